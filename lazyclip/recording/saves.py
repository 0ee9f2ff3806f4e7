"""What a checkpoint needs, stated in each folder that its rows name, and when that is released."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from lazyclip._sources.track import Segment
from lazyclip.errors import LazyClipError, VideoAccessError
from lazyclip.recording import holds
from lazyclip.recording.holds import Needs
from lazyclip.recording.places import Place

SUFFIX = ".checkpoint"


class Save(NamedTuple):
    name: str  # <run>-<when it was noted>
    time: int  # Of the save itself, in nanoseconds.
    segments: frozenset[Segment] = frozenset()
    counts: bool | None = False  # None in version 1, which does not say.
    unfinished: bool = False  # Nothing shows yet that its process got past it.
    resumes: str | None = None  # The save that this stands for, if the run was resumed from it.
    place: Place | None = None
    folders: frozenset[str] = frozenset()

    @property
    def run(self) -> str:
        return self.name.partition("-")[0]

    @property
    def noted(self) -> int:
        return int(self.name.partition("-")[2])


@functools.lru_cache(maxsize=1024)
def parse(file: str, text: bytes) -> Save:
    def build(fields: dict[str, Any]) -> Save:
        name = os.path.basename(file).removesuffix(SUFFIX)
        save = Save(name, int(name.partition("-")[2]), holds.as_segments(fields["segments"]), None)
        if fields["version"] == 1:
            return save
        plain = {key: fields[key] for key in ("time", "counts", "unfinished", "resumes")}
        place, folders = Place.parse(fields["place"]), frozenset(fields["folders"])
        return save._replace(place=place, folders=folders, **plain)

    return holds.fields_of(file, text, build)


def write(save: Save, needs: Needs) -> None:
    for folder in filter(os.path.isdir, needs):
        place = save.place and save.place._replace(folder=folder)
        fields = save._replace(segments=needs[folder], place=place, folders=frozenset(needs))
        try:
            os.makedirs(holds.path(folder, ""), exist_ok=True)
            holds.store(folder, save.name + SUFFIX, dict(list(fields._asdict().items())[1:]))
        except OSError as error:
            if not holds.is_read_only(folder, error):
                raise VideoAccessError(
                    f"Noting a checkpoint in {folder} failed: {error.strerror}. Pruning could "
                    "delete its frames. Free some space, and save it again."
                ) from error


def amend(name: str, folders: Iterable[str], **changes: Any) -> None:
    """Change a save where it has not been released. A failure only keeps it for longer."""
    with contextlib.suppress(OSError, LazyClipError):
        found = {f: save for f in folders if (save := holds.load(f, name + SUFFIX, parse))}
        for save in list(found.values())[:1]:
            write(save._replace(**changes), {f: one.segments for f, one in found.items()})


def released(saves: Collection[Save], run: str, keep: int) -> set[str]:
    """Which of the untied `saves` of `run` and its ended ancestors `keep_checkpoints` lets go."""
    if not keep:
        return {save.name for save in saves}
    latest = {save.run: save.time for save in sorted(saves, key=lambda save: save.time)}
    counted = [s for s in saves if (s.time < latest[s.run] if s.counts is None else s.counts)]
    times = sorted({save.time for save in counted})
    if len(times) < keep:
        return set()
    # Until a newer one of its own counts, that is the checkpoint that the run was resumed from.
    own = (save for save in saves if save.run == run and (save.counts or save.resumes))
    fallback = max(own, key=lambda save: save.noted, default=None)
    return {save.name for save in saves if save.time < times[-keep] and save != fallback}
