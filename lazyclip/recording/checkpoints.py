"""The checkpoints of one storage: noting them, resuming from one, and counting them."""

from __future__ import annotations

import hashlib
import threading
import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from lazyclip._sources.track import VERSION
from lazyclip.recording import holds, saves
from lazyclip.recording.holds import Needs
from lazyclip.recording.ledger import Ledger
from lazyclip.recording.places import Place
from lazyclip.recording.saves import Save


class Saved(NamedTuple):
    """The recorder's state in a checkpoint."""

    runs: frozenset[str]  # The run that saved it, and those that it was resumed from.
    name: str | None  # Of its `Save`. None from releases that did not say.
    needs: Needs  # The segments that were on disk.
    assigned: bool  # Whether frame numbers had been assigned inside the storage.
    parted: Mapping[str, int]  # When each of the earlier `runs` was resumed from, in nanoseconds.

    def state(self, home: str) -> dict[str, Any]:
        lists = {folder: [list(s) for s in sorted(one)] for folder, one in self.needs.items()}
        return {
            "version": VERSION,
            "runs": sorted(self.runs),
            "segments": lists.pop(home, []),
            "folder": home,
            "elsewhere": lists,
            "save": self.name,
            "assigned": self.assigned,
            "parted": dict(self.parted),
        }

    @classmethod
    def parse(cls, state: dict[str, Any], home: str) -> Saved:
        lists = [
            (state.get("folder", home), state["segments"]),
            *state.get("elsewhere", {}).items(),
        ]
        needs = holds.merged(*({holds.located(f): holds.as_segments(s)} for f, s in lists))
        newer = state.get("assigned", True), state.get("parted", {})
        return cls(frozenset(state["runs"]), state.get("save"), needs, *newer)


class Checkpoints:
    def __init__(self, home: str, run: str, ancestors: Mapping[str, int]) -> None:
        self._home, self.run = home, run
        self.ancestors = ancestors  # The runs that it comes from, and when it parted from each.
        self.latest: Save | None = None
        self.needs: Needs = {}  # Those of `latest`.
        self._asked: Needs = {}  # The part that was known as it began.
        self._repeated = False  # Whether `latest` stands for several saves.
        self._saver: threading.Thread | None = None  # While `latest` is unfinished.
        self._uncounted: dict[str, Needs] = {}  # By name: those that count once a save begins.
        self._resumed: tuple[Saved, Needs] | None = None  # Until it is noted.
        self._clock = 0
        self._turn = threading.RLock()

    def _new(self, **fields: Any) -> Save:
        self._clock = now = max(time.time_ns(), self._clock + 1)
        return Save(f"{self.run}-{now:020}", now)._replace(**fields)

    def _with_home(self, needs: Needs) -> Needs:
        """A note is also kept where its run records, as only that folder shows if the run is on."""
        return {self._home: frozenset(), **needs} if any(needs.values()) else {}

    def _write(self, save: Save, needs: Needs) -> None:
        saves.write(save, self._with_home(needs))
        for folder in needs:
            holds.await_deleters(folder)

    def begin(self, needs: Needs) -> None:
        """Note a save that is about to be made. From now on those before it count."""
        with self._turn:
            self.note_resumed()
            before = self.latest
            if before and not (before.place or before.resumes) and needs == self._asked:
                self._write(before, self.needs)  # The same frames need no second note.
                self._uncounted[before.name], self._repeated = self.needs, True
                return
            self._write(save := self._new(unfinished=True), needs)
            earlier, self._uncounted = self._uncounted, {save.name: needs}
            self.latest, self.needs, self._asked, self._repeated = save, needs, needs, False
            self._saver = threading.current_thread()
            for name, folders in earlier.items():
                saves.amend(name, self._with_home(folders), counts=True, unfinished=False)

    def extend(self, needs: Needs) -> None:
        with self._turn:
            needs = holds.merged(self.needs, {f: some for f, some in needs.items() if some})
            if self.latest and needs != self.needs:
                self._write(self.latest, needs)
                self.needs = self._uncounted[self.latest.name] = needs

    def failed(self) -> None:
        """The latest save raised an error, so it never counts."""
        if self.latest:
            self._uncounted.pop(self.latest.name, None)
        self._saver = None

    def moved_on(self, *, any_thread: bool = False) -> None:
        """The calling thread is past any save that it began."""
        if self._saver is not None and (any_thread or self._saver is threading.current_thread()):
            with self._turn:
                if self.latest:
                    self.latest = self.latest._replace(unfinished=False)
                    saves.amend(self.latest.name, self._with_home(self.needs), unfinished=False)
                self._saver = None

    def tie(self, place: Place, *, only_there: bool) -> None:
        """Keep the latest save while `place` lasts and, unless it is `only_there`, as before."""
        self.moved_on(any_thread=True)
        with self._turn:
            assert self.latest
            if only_there and self.latest.place is None and not self._repeated:
                self._write(save := self.latest._replace(place=place), self.needs)
                self.latest = save
            else:
                self._write(self._new(place=place), self.needs)

    def descend_from(self, runs: Collection[str], parted: Mapping[str, int]) -> None:
        now, known = time.time_ns(), self.ancestors
        times = {run: max(parted.get(run, now), known.get(run, 0)) for run in runs}
        self.ancestors = {run: at for run, at in {**known, **times}.items() if run != self.run}

    def resume(self, saved: Saved, needs: Needs) -> None:
        with self._turn:
            self.descend_from(saved.runs, saved.parted)
            self._resumed = saved, holds.merged(saved.needs, needs)

    def note_resumed(self) -> None:
        """Hold the checkpoint that was loaded, as its own run may let it go."""
        with self._turn:
            if self._resumed is None:
                return
            saved, needs = self._resumed
            ledgers = [Ledger(folder) for folder in needs]
            original = _original(saved, ledgers)
            self._clock = max(self._clock, original.time)
            note = self._new(time=original.time, place=original.place, resumes=original.name)
            self._write(note := note._replace(counts=bool(original.counts)), needs)
            self._take_over(note, ledgers)
            self.moved_on(any_thread=True)
            self.latest, self.needs, self._uncounted[note.name] = note, needs, needs
            self._resumed, self._repeated = None, False

    def _take_over(self, note: Save, ledgers: list[Ledger]) -> None:
        """Clear up after ended jobs that were resumed from the same checkpoint."""
        notes = [s for one in ledgers for s in one.saves.values() if s.resumes == note.resumes]
        homes = {holds.located(folder) for save in notes for folder in save.folders}
        ledgers = [*ledgers, *map(Ledger, homes - {one.folder for one in ledgers})]
        found = _all_saves(ledgers, self.run)
        notes = [s for s in found if s.resumes == note.resumes and s.name != note.name]
        attempts = {save.run for save in notes} - {self.run}
        cut = sorted((s for s in found if s.run in attempts and s.unfinished), key=lambda s: s.time)
        for save in cut[-1:]:  # It may be whole, so it stays until newer ones count.
            needs = {x.folder: x.saves[save.name].segments for x in ledgers if save.name in x.saves}
            self._write(self._new(time=save.time, unfinished=True), needs)
        for ledger in ledgers:
            ledger.release({save.name for save in notes + cut})

    def release(self, ledgers: Collection[Ledger], keep: int) -> None:
        """Let go of the checkpoints that `keep` newer ones have replaced."""
        with self._turn:
            found = _all_saves(ledgers, self.run)
            # A run that saved again after this one had parted from it has a count of its own.
            went_on = {s.run for s in found if s.noted > self.ancestors.get(s.run, s.noted)}
            line = {self.run, *self.ancestors} - went_on
            mine = [save for save in found if save.run in line and save.place is None]
            names = saves.released(mine, self.run, keep)
            for ledger in ledgers:
                # As read again, in case it was tied to a path in the meantime.
                now = (holds.load(ledger.folder, n + saves.SUFFIX, saves.parse) for n in names)
                ledger.release({save.name for save in now if save and save.place is None})


def _all_saves(ledgers: Collection[Ledger], run: str) -> list[Save]:
    """Those of `run` and of ended runs. A run that is going decides on its own."""
    going = set().union(*(ledger.running for ledger in ledgers)) - {run}
    found = {name: save for ledger in ledgers for name, save in ledger.saves.items()}
    return [save for save in found.values() if save.run not in going]


def _original(saved: Saved, ledgers: list[Ledger]) -> Save:
    """The note of the save that `saved` is from, or a stand-in if that was released."""
    found = sorted((s for one in ledgers for s in one.saves.values()), key=lambda save: save.noted)
    if saved.name is not None:
        same = [save for save in found if saved.name in (save.name, save.resumes)]
        stand_in = Save(saved.name, int(saved.name.partition("-")[2]))
        return stand_in._replace(place=same[0].place, counts=same[0].counts) if same else stand_in
    same = [s for s in found if s.run in saved.runs and s.segments in saved.needs.values()]
    digest = hashlib.sha256(repr([sorted(s) for s in saved.needs.values()]).encode()).hexdigest()
    return Save(digest[:16], same[0].time if same else 0)
