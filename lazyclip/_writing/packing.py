"""Joins the parts of a group into its table, videos and episode metadata, and checks them."""

from __future__ import annotations

import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lazyclip._io import files
from lazyclip._lerobot import statistics
from lazyclip._lerobot.extension import HAS_FINAL
from lazyclip._lerobot.saved_frames import LEAD
from lazyclip._runtime.files import drafting
from lazyclip._runtime.threads import run_all
from lazyclip._sources.frame_source import Video
from lazyclip._writing import coding, columns, parts, pixels, video
from lazyclip._writing.columns import DEPTH, NUMBERS, TEXT, VIDEO
from lazyclip._writing.episode import BOOKKEEPING, OBSERVATION
from lazyclip._writing.plan import DATA_PATH, EPISODES_PATH, VIDEO_PATH, FilePlan, Member, place_of


class Packer:
    """Packs one group, once."""

    def __init__(
        self,
        plan: FilePlan,
        group: int,
        options: coding.EncodingOptions,
        parts_folder: Path,
        root: Path,
    ) -> None:
        self._plan, self._options, self._folder, self._root = plan, options, parts_folder, root
        self._members, self._place = plan.groups[group], place_of(group)
        self._pa = files.arrow()
        self._episodes: dict[str, list[Any]] = defaultdict(list)
        self._finals: dict[str, list[Any]] = defaultdict(list)
        self._leads: dict[str, list[bytes | None]] = defaultdict(list)
        self._moments: dict[str, statistics.Statistics] = {}
        self._samples: dict[str, list[np.ndarray]] = defaultdict(list)

    def pack(self, advance: Callable[[float], object]) -> dict[str, np.ndarray]:
        """Returns what the statistics and the report need of the group, under "FEATURE/NAME"."""
        videos, rate = self._plan.of_kind(VIDEO), self._options.rate
        frames = [member.summary.length + member.summary.has_final for member in self._members]
        firsts = np.cumsum([0, *frames]).tolist()
        errors = np.zeros((len(self._members), len(videos)))
        with ExitStack() as drafts:
            paths = {name: self._draft(drafts, VIDEO_PATH, video_key=name) for name in videos}
            self._write_videos(paths)
            seconds = np.arange(firsts[-1]) / float(rate)
            written = {name: video.open_written(name, paths[name], seconds) for name in videos}

            def check_member(position: int) -> None:
                errors[position] = self._check(self._members[position], written, firsts[position])
                advance(1)

            # The tables need the GIL and decoding does not, so they share the cores well.
            tables = self._draft(drafts, DATA_PATH), self._draft(drafts, EPISODES_PATH)
            tasks: list[Callable[[], None]] = [partial(self._write_tables, *tables, firsts)]
            tasks += [partial(check_member, position) for position in range(len(self._members))]
            run_all(lambda task: task(), tasks)
        totals = {f"{name}/error": sum_ for name, sum_ in zip(videos, errors.sum(0), strict=True)}
        for name, moments in self._moments.items():
            totals |= {f"{name}/{stat}": values for stat, values in moments.items()}
            totals[f"{name}/sample"] = np.concatenate(self._samples[name])
        return totals

    def _check(self, member: Member, videos: dict[str, Video], first: int) -> list[float]:
        """For each video, the sum of the mean squared errors of the episode's rows."""
        errors = []
        with self._part(member) as part:
            for name, written in videos.items():
                what = f"{name} of {member.source}"
                error = video.check(what, written, first, part.samples(name))
                errors.append(error * member.summary.length)
        return errors

    def _draft(self, drafts: ExitStack, template: str, **fields: str) -> Path:
        return drafts.enter_context(drafting(self._root / template.format(**self._place, **fields)))

    @contextmanager
    def _part(self, member: Member) -> Iterator[parts.EncodedEpisode]:
        with zipfile.ZipFile(self._folder / member.part) as archive:
            yield parts.EncodedEpisode(archive)

    def _write_videos(self, paths: dict[str, Path]) -> None:
        with ExitStack() as stack:
            muxers, rate = {}, self._options.rate
            for name, path in paths.items():
                setup = self._options.setup(self._plan.features[name])
                muxers[name] = stack.enter_context(video.muxing(path, setup, rate, 1 / rate))
            for member in self._members:
                with self._part(member) as part:
                    for name, muxer in muxers.items():
                        for packet in part.packets(name):
                            muxer.append(*packet)

    def _write_tables(self, rows_path: Path, episodes_path: Path, firsts: list[int]) -> None:
        with ExitStack() as stack:
            table = None
            for member, first in zip(self._members, firsts, strict=False):
                self._list(member, first)
                with self._part(member) as part:
                    for name in self._plan.stacks:
                        self._leads[name].append(part.lead(name))
                    for rows in self._rows(member, part):
                        if table is None:
                            table = self._pa.parquet.ParquetWriter(rows_path, rows.schema)
                            stack.enter_context(table)
                        table.write_table(rows)
        self._pa.parquet.write_table(self._metadata(), episodes_path)

    def _list(self, member: Member, first_frame: int) -> None:
        length, rate = member.summary.length, self._options.rate
        row = {"episode_index": member.number, "tasks": member.summary.tasks, "length": length}
        row["dataset_from_index"] = member.first_row
        row["dataset_to_index"] = member.first_row + length
        videos = [f"videos/{name}" for name in self._plan.of_kind(VIDEO)]
        for kind in ("data", "meta/episodes", *videos):
            row |= {f"{kind}/{name}": number for name, number in self._place.items()}
        for prefix in videos:
            row[f"{prefix}/from_timestamp"] = float(first_frame / rate)
            row[f"{prefix}/to_timestamp"] = float((first_frame + length) / rate)
        row["lazyclip/source"] = member.source
        if self._plan.has_finals:
            row[HAS_FINAL] = member.summary.has_final
        for name, value in row.items():
            self._episodes[name].append(value)

    def _numbers(self, member: Member, part: parts.EncodedEpisode) -> dict[str, np.ndarray]:
        length, found = member.summary.length, {}
        for name, feature in self._plan.of_kind(NUMBERS).items():
            has_final = member.summary.has_final and name.startswith(OBSERVATION)
            values = columns.fitted(part.values(name), length + has_final, feature)
            found[name] = values[:length]
            if self._plan.has_finals and name.startswith(OBSERVATION):
                last = columns.to_arrow(values[-1:].copy())
                self._finals[name].append(last if has_final else self._pa.nulls(1, last.type))
        steps = np.arange(length)
        made = {
            "timestamp": steps / float(self._options.rate),
            "frame_index": steps,
            "episode_index": np.full(length, member.number),
            "index": member.first_row + steps,
            "task_index": np.array([self._plan.tasks[task] for task in part.tasks]),
        }
        return found | {name: made[name].astype(dtype) for name, dtype in BOOKKEEPING.items()}

    def _rows(self, member: Member, part: parts.EncodedEpisode) -> Any:
        """Yields the episode's rows as tables, each for one row group."""
        pa, length = self._pa, member.summary.length
        numbers = self._numbers(member, part)
        for name, values in numbers.items():
            self._describe(member, name, values.reshape(length, -1))
        for name, feature in self._plan.of_kind(VIDEO, DEPTH).items():
            values = part.values(name)[:length, 0].reshape(-1, feature.shape[2])
            if feature.kind == VIDEO:
                values = np.broadcast_to(values / np.float32(255), (len(values), 3))
            self._describe(member, name, values)
        arrays = {name: columns.to_arrow(values) for name, values in numbers.items()}
        for name in self._plan.of_kind(TEXT):
            arrays[name] = pa.array(part.text.get(name, [""] * length), pa.string())
        table, depths = pa.table(arrays), self._plan.of_kind(DEPTH)
        images = {name: self._depth_images(member, part, name) for name in depths}
        # A reader takes a whole row group for one image, so those with images are short.
        areas = sum(feature.shape[0] * feature.shape[1] for feature in depths.values())
        step = min(100, pixels.block_length(4 * areas)) if depths else length
        image_type = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
        for start in range(0, length, step):
            rows = table.slice(start, step)
            for name, stream in images.items():
                cells = [{"bytes": data} for data in islice(stream, len(rows))]
                rows = rows.append_column(name, pa.array(cells, image_type))
            yield rows
        for name, stream in images.items():
            self._finals[name].append(pa.array([next(stream, None)], pa.binary()))

    def _depth_images(self, member: Member, part: parts.EncodedEpisode, name: str) -> Any:
        for (data, _), checksum in zip(part.packets(name), part.checksums[name], strict=True):
            if video.checksums(coding.decode_depth(data)[None]) != [checksum]:
                raise video.refusal(f"{name} of {member.source}", "is not exact")
            yield data

    def _describe(self, member: Member, name: str, values: np.ndarray) -> None:
        length, found = member.summary.length, statistics.describe(values)
        shape = self._plan.statistics_shape(name)
        for stat in ("min", "max", "mean", "std", *statistics.QUANTILES):
            self._episodes[f"stats/{name}/{stat}"].append(found[stat].reshape(shape))
        self._episodes[f"stats/{name}/count"].append([length])
        # A short episode has more probes to a frame, and must not weigh more for it.
        per_row = len(values) // length
        found["finite"] = found["finite"] / per_row
        self._moments[name] = statistics.pooled(self._moments.get(name), found)
        kept = min(per_row, video.FEWEST_PROBES_PER_FRAME)
        values = values.reshape(length, per_row, -1)[:, :kept].reshape(length * kept, -1)
        sample = statistics.sample(values, kept * self._plan.rows, member.number)
        self._samples[name].append(sample)

    def _metadata(self) -> Any:
        pa, arrays = self._pa, {}
        for name, values in self._episodes.items():
            if isinstance(values[0], np.ndarray):
                arrays[name] = columns.to_arrow(np.stack(values), fixed_size=False)
            else:
                arrays[name] = pa.array(values)
        if self._plan.has_finals:
            for name, finals in self._finals.items():
                arrays[f"lazyclip/final/{name}"] = pa.concat_arrays(finals)
        for name, leads in self._leads.items():
            arrays[LEAD + name] = pa.array(leads, pa.binary())
        return pa.table(arrays)
