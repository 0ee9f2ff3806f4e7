"""`RecordVideoTransform`. Pickled buffers name this module, so the class must stay here."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torchrl.envs.transforms import MultiStepTransform

from lazyclip._codec.encoder import Coding
from lazyclip._decode.reader import Reader
from lazyclip._index.index import Ints
from lazyclip._io import paths
from lazyclip._reference.rows import OPEN_END, Rows
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.process import warn_once
from lazyclip._sources.address import RECORDING, Address
from lazyclip._sources.track import CHANNELS_FIRST, CHANNELS_LAST, NO_CHANNELS, VERSION, track_at
from lazyclip.errors import BackendError, UsageError
from lazyclip.recording.lifecycle import SessionTransform
from lazyclip.recording.steps import Steps
from lazyclip.recording.writer import Options
from lazyclip.ref import from_fields, holds_references
from lazyclip.transforms.base import Outputs
from lazyclip.transforms.entries import key_list, next_key, offsets_per_key, put, put_frames

# Frames kept on either side of a step, whatever `offsets` is, for other readers' windows.
_LEAST_REACH = 16


class RecordVideoTransform(SessionTransform):
    """Stores the pixels added to a replay buffer as video, and decodes them on sampling.

    The storage holds one reference per step and camera. `("next", key)` is recorded and restored
    with each key. A row can be sampled, from any process, as soon as it has been added.

    Args:
        directory: The local or mounted folder for the videos. It may hold other files.
        in_keys: Where the frames are: uint8 RGB or gray, or uint16 depth, as `[C, H, W]`,
            `[H, W, C]` or `[H, W]`. They come back in the same shape and dtype.
        codec: "h264", "vp9" or "ffv1". Depth always uses FFV1.
        crf: Makes the coding lossy, except for depth. Lower is better and larger: 1 to 51 for
            H.264, and to 63 for VP9.
        keyframe_interval: Longer gives smaller files and slower sampling.
        fps: The rate at which a player shows the frames.
        segment_frames: The frames in each file. Pruning deletes whole files.
        max_streams: The most episodes that can be in progress at once in flat batches.
        traj_key: Where trajectory ids are. By default `("collector", "traj_ids")`, `"traj_ids"`
            or `"episode"`, if one is there.
        decode: If false, samples keep their references, for another recorder to decode.
        offsets: Frame offsets to stack on sampling, as in `DecodeVideoTransform`.
        device, dtype, size, num_threads, cache_bytes, backend: As in `DecodeVideoTransform`.
    """

    _newest_format = VERSION
    _if_no_references = "Give the buffer this transform before adding rows, first in its Compose."

    def __init__(
        self,
        directory: paths.PathLike,
        *,
        in_keys: Sequence[NestedKey],
        codec: str = "h264",
        crf: int | None = None,
        keyframe_interval: int = 8,
        fps: float = 30,
        segment_frames: int = 1024,
        max_streams: int = 256,
        traj_key: NestedKey | None = None,
        decode: bool = True,
        offsets: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        size: Sequence[int] | None = None,
        num_threads: int | None = None,
        cache_bytes: int = 0,
        backend: str = "auto",
    ) -> None:
        if sys.platform == "win32":
            raise BackendError("Recording needs POSIX file locks. On Windows, run it under WSL.")
        listed = list(dict.fromkeys(key_list(in_keys or [])))
        if not listed:
            raise UsageError('in_keys must name the frames to record, such as ["pixels"].')
        per_key = dict(zip(listed, offsets_per_key(offsets, listed), strict=True))
        keys = [key for key in listed if key not in map(next_key, listed)]
        super().__init__(keys)
        self.device, self.dtype = device, dtype
        self._offsets = [per_key[key] for key in keys]
        self._traj_key, self._decodes = traj_key, bool(decode)
        self._reading: dict[str, Any] = dict(
            size=size, backend=backend, num_threads=num_threads, cache_bytes=cache_bytes
        )
        self._reader = Reader(**self._reading)
        farthest = max((int(np.abs(o).max()) for o in self._offsets if o is not None), default=0)
        self._settings = Options(
            _local_folder(directory),
            Coding(codec, crf, keyframe_interval, fps),
            whole_number("segment_frames", segment_frames, 1, 2**31 - 1),
            whole_number("max_streams", max_streams, 1),
            self._reader.num_threads,
            reach=max(farthest, _LEAST_REACH) + 1,
        )
        self._begin_session()

    def close(self) -> None:
        """Finish the open segments. Rows stay readable, and later ones begin new episodes."""
        self._session.writer.close()

    def _record(self, tensordict: TensorDictBase) -> Any:
        entries = {key: self._entry(tensordict, key) for key in self.in_keys}
        found = {key: value for key, value in entries.items() if value is not None}
        keys = [key for key, value in found.items() if not holds_references(value)]
        if not tensordict.batch_size.numel():
            return None if keys else tensordict
        if not keys:
            return tensordict
        steps = Steps(tensordict, keys, self._traj_key)
        self._check_order()
        written = self._session.write(steps)
        if any(offsets is not None for offsets in self._offsets):
            for cause in written.splits:
                warn_once(
                    (self._session.run, cause),
                    f"{cause}, so an episode in {self._settings.folder} was split. Every frame is "
                    "stored, but offsets= pads at the split as it does at a reset.",
                )
        stored = tensordict.exclude(*map(next_key, keys)).clone(recurse=False)
        return put(stored, {key: from_fields(f) for key, f in written.references.items()})

    def _check_order(self) -> None:
        for container in self._session.containers:
            before = takewhile(lambda transform: transform is not self, container.transforms)
            if any(isinstance(transform, MultiStepTransform) for transform in before):
                raise UsageError(
                    "MultiStepTransform would see the rows after their next frames have been "
                    "recorded, and could not shift them. Put it after RecordVideoTransform."
                )

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self._decodes:
            # A copy, because a storage may hand out its own rows.
            tensordict = put_frames(tensordict.clone(recurse=False), self._decode(tensordict))
        self._session.tick()
        return tensordict

    def _outputs(self, out_key: NestedKey, rows: Rows, offsets: Ints | None) -> Outputs:
        kinds = set(map(_as_recorded, rows.addresses))
        if len(kinds) > 1:
            raise UsageError(
                f"The rows at {out_key!r} differ in channel order, or in having a next frame, so "
                "one batch can't hold them. Keep them in separate buffers."
            )
        has_next = any(has_next for _, has_next in kinds)
        if offsets is not None:
            rows = _bounded(rows, offsets, has_next)
        yield out_key, rows
        if has_next:
            yield next_key(out_key), rows._replace(frames=rows.frames + 1)

    def _laid_out(self, frames: torch.Tensor, rows: Rows) -> torch.Tensor:
        layout = _as_recorded(rows.addresses[0])[0] if rows.addresses else CHANNELS_FIRST
        if layout != CHANNELS_LAST:
            return frames[:, 0] if layout == NO_CHANNELS else frames
        if frames.shape[1] == 1:
            return frames[:, 0, ..., None]
        if frames.is_cpu and frames.dtype == torch.uint8:  # NumPy is several times faster at this.
            return torch.from_numpy(np.stack([plane.numpy() for plane in frames.unbind(1)], -1))
        return torch.stack(frames.unbind(1), -1)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_settings": dataclasses.asdict(self._settings),
            "_reader": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        fields = state["_settings"]
        folder = next(filter(os.path.isdir, paths.candidates(fields["folder"])), fields["folder"])
        self._settings = Options(
            **fields | {"folder": folder, "coding": Coding(**fields["coding"])}
        )
        self._reader = Reader(**self._reading)
        self._resume_session(state)


def _local_folder(directory: paths.PathLike) -> str:
    folder = paths.absolute(directory)
    if paths.is_url(folder):
        raise UsageError(
            "Recording appends to files, which a URL can't. Give a local or mounted folder."
        )
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise UsageError(f"{folder} is a file. Give a folder for the videos.")
    return folder


def _as_recorded(address: Address) -> tuple[int, bool]:
    """The layout of the frames, and whether each has a next. Plain files have none."""
    track = track_at(address) if address.kind == RECORDING else None
    return (track.layout, track.has_next) if track else (CHANNELS_FIRST, False)


def _bounded(rows: Rows, offsets: Ints, has_next: bool) -> Rows:
    """Windows that only look back need not find out where an open episode stops."""
    if offsets.max() > 0 or any(address.kind != RECORDING for address in rows.addresses):
        return rows.settled()
    stops = np.where(rows.stops == OPEN_END, rows.frames + 1 + has_next, rows.stops)
    return rows._replace(stops=stops)
