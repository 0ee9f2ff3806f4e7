"""One recorder's work for one storage, in one process: writing its frames, and pruning them."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import math
import os
import secrets
import socket
import warnings
import weakref
from collections.abc import Iterator
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from lazyclip._observations.batch import IncomingBatch, WriteContext
from lazyclip._pruning import holds
from lazyclip._pruning.holds import Needs
from lazyclip._pruning.leases import Leases
from lazyclip._pruning.listing import FolderListing
from lazyclip._pruning.private_folder import PrivateFolder, is_private
from lazyclip._pruning.pruner import Pruner, Scan
from lazyclip._pruning.usage import Usage
from lazyclip._record import carrying, compaction
from lazyclip._record.writer import (
    LONGEST_SEGMENT,
    SEGMENTS_PER_BUFFER,
    SHORTEST_SEGMENT,
    RecorderOptions,
    Writer,
    Written,
)
from lazyclip._runtime.process import no_fork, warn_once
from lazyclip._sources.track import Segment, list_segments
from lazyclip._torchrl import reads, torchrl_private, torn_rows
from lazyclip._torchrl import storage as storages
from lazyclip.errors import LazyClipWarning, UsageError, VideoAccessError

# With no folder, a memmap storage that the user has placed keeps its frames in this subfolder.
_BESIDE_MEMMAP = "lazyclip-videos"
_ROWS_PER_TICK = 4
NAME_A_FOLDER = 'Name a folder for the videos, as in RecordVideoTransform("run/videos", ...).'


def new_run(family: str = "") -> str:
    return family + secrets.token_hex(8)[len(family) :]


class RecorderSetup(NamedTuple):
    """What a recorder says about the storages that it serves."""

    options: RecorderOptions
    keys: tuple[Any, ...]
    family: str  # How the runs begin that it and its copies record outside any buffer.
    decodes: bool


class SharedRun(NamedTuple):
    """What a spawned process needs in order to record for the same storage."""

    folder: str
    run: str
    prunes: bool


class Recorder:
    """Records rows that it returns to its caller. Nobody prunes them until a buffer gets them."""

    def __init__(self, recipe: RecorderSetup, leases: Leases) -> None:
        self.recipe, self.options, self.home = recipe, recipe.options, leases.home.folder
        self._begin(leases)

    def _begin(self, leases: Leases) -> None:
        self.leases, self.run = leases, leases.run
        self.writer = Writer(self.options, leases.home)
        self._finalizer: Finalize | None = None

    def _finish_with(self, lasting: object) -> None:
        if self._finalizer is None:
            # Unlike `atexit`, this also runs when a forked worker ends.
            self._finalizer = Finalize(lasting, self.writer.close, exitpriority=0)

    def write(self, batch: IncomingBatch, given: WriteContext, rows: int) -> Written:
        self._finish_with(self)
        return self.writer.append(batch, given)

    def for_child(self) -> Leases:
        """The leases of a process that is about to be forked, so that no moment goes unstated."""
        return Leases(self.home, new_run(self.recipe.family), in_buffer=False)

    def forked(self, leases: Leases | None) -> None:
        """Start afresh in a child, where the parent's leases must not outlast the parent."""
        self.leases.release()
        in_buffer = self.leases.home.lease.in_buffer
        self._begin(leases or Leases(self.home, new_run(), in_buffer=in_buffer))


class StorageRecorder(Recorder):
    """It lasts as long as its storage, which it must not keep alive.

    Args:
        memmap: A file that exists while the storage's rows do, if they can outlast the process.
        shared: The run of the process that started this one, if that has the same storage.
    """

    def __init__(
        self,
        recipe: RecorderSetup,
        buffer: Any,
        memmap: str | None,
        shared: SharedRun | None = None,
    ) -> None:
        self._buffer, self._storage = weakref.ref(buffer), weakref.ref(buffer.storage)
        self._memmap = memmap and os.path.realpath(memmap)
        self.siblings: weakref.WeakSet[StorageRecorder] = weakref.WeakSet()  # Of the same storage.
        self._scanner = storages.Scanner(recipe.options.reach)
        self._private: PrivateFolder | None = None
        folder = shared.folder if shared else self._choose_folder(recipe.options.folder)
        if recipe.options.folder is None and (folder is None or is_private(folder)):
            self._private = PrivateFolder(folder)
            folder = self._private.path
        assert folder is not None
        run = shared.run if shared else self._choose_run(folder, recipe)
        super().__init__(recipe, Leases(folder, run, in_buffer=True))
        prunes = self._pruning or bool(shared and shared.prunes)
        self.leases.announce(memmap=self._memmap, prunes=prunes)
        self._release_folder_at_exit()

    def _choose_folder(self, named: str | None) -> str | None:
        if named is not None:
            return holds.located(named)
        if self._memmap is not None:
            folder = os.path.join(os.path.dirname(self._memmap), _BESIDE_MEMMAP)
            with contextlib.suppress(OSError):
                os.makedirs(folder, exist_ok=True)
                return folder
        return None

    def _choose_run(self, folder: str, recipe: RecorderSetup) -> str:
        """A memmap storage that is opened again carries on with its run, and so prunes that."""
        if self._memmap is None:
            return new_run()
        name = repr((socket.gethostname(), self._memmap, recipe.keys))
        run = hashlib.blake2b(name.encode(), digest_size=8).hexdigest()
        return new_run() if run in FolderListing(folder, {}).running else run

    def _begin(self, leases: Leases) -> None:
        super()._begin(leases)
        recipe = self.recipe
        self._pruner = Pruner(leases, recipe.family, recipe.decodes, reads.on_other_threads)
        self._pruning = recipe.options.folder is None
        self._folder_finalizer: Finalize | None = None
        self._saves: set[object] = set()  # A token for each save or load that is under way.
        self._due, self._warned = True, False
        self._is_sparse = False  # A pass while sampling found rows to move, which a write will do.
        # Since the last pass: the rows written or dropped here, and the buffer's own count then.
        self._changed = self._count = self._ticked = 0
        self._loaded_count = 0  # Rows that wrapped round before a load are not this run's doing.
        self._emptied: set[str] = set()  # The tracks whose episodes may go on after `empty`.

    def _release_folder_at_exit(self) -> None:
        if self._private is not None and self._folder_finalizer is None:
            # With this priority it runs last, once the process's workers have ended.
            self._folder_finalizer = Finalize(self.storage, self._private.release, exitpriority=-1)

    @property
    def storage(self) -> Any:
        return self._storage()

    @property
    def buffer(self) -> Any:
        return self._buffer()

    def locked(self) -> Any:
        """Keeps this process's other threads off the rows."""
        return torchrl_private.replay_lock(self.buffer) or contextlib.nullcontext()

    def shared_run(self) -> SharedRun:
        return SharedRun(self.home, self.run, self.leases.home.lease.prunes)

    # Rows arrive.

    def write(self, batch: IncomingBatch, given: WriteContext, rows: int) -> Written:
        self._finish_with(self.storage)
        self._changed += rows
        try:
            return self.writer.append(batch, given)
        except VideoAccessError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self.prune():
                raise
        return self.writer.append(batch, given)

    def receive(self, data: Any, rows: int) -> None:
        """Take note of rows that come recorded, on their way to the storage."""
        usage = storages.usage_of(data, self.options.reach)
        homes = {self.home, *(sibling.home for sibling in self.siblings)}
        for track in usage.spans:
            if is_private(track.folder) and track.folder not in homes:
                raise UsageError(
                    f"These references are to {track.folder}, which goes with another buffer. "
                    "Pass that buffer's rows with their pixels, as other[:] gives them. Or, for "
                    f"that buffer: {NAME_A_FOLDER}"
                )
        self._changed += rows
        self.leases.add(usage.by_folder())
        self._pruner.received(usage)

    def opened(self, *, keep_assigned: bool = True) -> None:
        """Take charge of rows that the storage has already, and say at once what is wrong."""
        with self.locked():
            needs = self._usage().by_folder()
            if self._may_write_rows(needs):
                torn_rows.mend_storage(self.storage, keep_assigned=keep_assigned)
            self.take_stock()
            error = carrying.missing(storages.usage_of(storages.all_rows(self.storage), None))
        if error is not None:
            warnings.warn(str(error), LazyClipWarning, stacklevel=2)

    def _may_write_rows(self, needs: Needs) -> bool:
        """Not if they are in files that are read-only, or that another process has open."""
        if self._memmap is None:
            return True
        for listing in (FolderListing(folder, {}) for folder in {self.home, *needs}):
            for holder in listing.locked - {self.leases.home.id}:
                if listing.leases[holder].memmap == self._memmap:
                    return False
        return os.access(self._memmap, os.W_OK)

    def take_stock(self) -> None:
        """State the needs of rows that did not come through this recorder."""
        self._due, self._loaded_count = True, torchrl_private.write_count(self.buffer)
        self.leases.add(self._usage().by_folder())
        self.leases.stored()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Keep all of the run's frames while the block saves or loads the rows."""
        token = object()
        try:
            first = not self._saves
            self._saves.add(token)
            shared = first and storages.is_shared(self.storage)
            with self.leases.saving() if shared else contextlib.nullcontext():
                yield
        finally:
            self._saves.discard(token)

    # Rows go.

    def prune_from_now_on(self, grace_seconds: float | None) -> None:
        self._pruning, self._due = True, True
        self._pruner.grace_seconds = grace_seconds
        self.leases.announce(prunes=True, memmap=self._memmap)

    @property
    def prunes(self) -> bool:
        return self._pruning

    def emptying(self) -> None:
        if self._pruning and len(self.storage):
            with self.locked():
                self._emptied = {track.id for track in self._usage().spans}
                self._changed += len(self.storage)

    def tick(self, *, writing: bool = False) -> None:
        """Make a pruning pass if enough rows have changed since the last. Cheap otherwise."""
        self.leases.stored()
        storage = self.storage
        # Asking TorchRL for its counts takes locks, which is too slow to do for each single row.
        is_soon = writing and not self._due and 0 < self._changed - self._ticked < _ROWS_PER_TICK
        if storage is None or is_soon:
            return
        self._ticked = self._changed
        self._release_folder_at_exit()
        count = torchrl_private.write_count(self.buffer)
        wraps = self._changed and count > max(storage.max_size, self._loaded_count)
        if wraps and not (self._pruning or self._warned):
            self._warn_of_wrapping()
        if not (self._pruning or self.leases.needs() or self.leases.home.lease.saving):
            return
        changed = max(self._changed, abs(count - self._count))
        is_due = self._due or (writing and self._is_sparse)
        if is_due or changed >= self._rows_between_passes(len(storage)):
            # Compacting changes the rows, which a caller who only reads them does not expect.
            self._pass(compact=writing)
        elif self._pruning and self._pruner.has_waited():
            self._pass(only_waiting=True)

    def _rows_between_passes(self, rows: int) -> int:
        """A pass reads every row of a tensor storage, so it waits for a share of them."""
        least = self.options.segment_frames or min(
            max(rows // 2, SHORTEST_SEGMENT), LONGEST_SEGMENT
        )
        return max(least, rows // SEGMENTS_PER_BUFFER)

    def prune(self) -> int:
        return self._pass(compact=True) if self._pruning and self.storage is not None else 0

    def _pass(self, *, compact: bool = False, only_waiting: bool = False) -> int:
        with self.locked():
            # A lazy storage may be about to open the files of an earlier job.
            unopened = self._memmap and torchrl_private.allocated_rows(self.storage) is None
            if self._saves or (unopened and not len(self.storage)):
                return 0
            if self.leases.home.lease.saving:  # Ctrl-C came as a save ended.
                self.leases.announce(saving=False)
            if self._private is not None:
                self._private.touch()
            self.writer.rows_stored()
            changed, count, freed = self._changed, torchrl_private.write_count(self.buffer), 0
            if self._pruning:
                freed = self._pruner.prune(lambda: self._scan(compact), only_waiting=only_waiting)
            else:
                self.leases.replace(self._scan(False).borrowed)
            if not only_waiting:
                if len(self.storage) >= self._rows_between_passes(0):
                    self._emptied = set()
                self._due, self._changed, self._count = False, self._changed - changed, count
            return freed

    def _usage(self) -> Usage:
        theirs = {sibling.run for sibling in self.siblings}
        return self._scanner.scan(self.storage).where(lambda track: track.run not in theirs)

    def _scan(self, compact: bool) -> Scan:
        self.leases.scan_begins()
        while True:
            in_flight = self.leases.home.lease._replace(segments=frozenset())
            usage = self._usage()
            tracks = {track.id for track in usage.spans} | self._emptied
            if not (self._pruning and self.writer.close_unused(tracks)):
                break
        own = usage.where(lambda track: track.run == self.run and track.folder == self.home)
        is_sparse = self._pruning and compaction.is_worthwhile(own, len(in_flight.tracks))
        self._is_sparse = is_sparse and not compact
        if is_sparse and compact and self._compact(own):
            usage = self._usage()
        borrowed = usage.where(lambda track: track.run != self.run)
        return Scan(usage.by_folder(), borrowed.by_folder(), in_flight)

    def _is_alone(self) -> bool:
        """Whether no other process has the storage, and could write a row as it is being moved."""
        listing = FolderListing(self.home, {})
        others = listing.leases.keys() - listing.dead - {self.leases.home.id}
        return all(listing.leases[holder].run != self.run for holder in others)

    def _compact(self, own: Usage) -> bool:
        if not self._is_alone():
            return False
        reach, open_from = self.options.reach, self.leases.home.lease.tracks
        with no_fork():
            moves = compaction.compact(own, open_from, reach, self.writer.own_track)
            if moves and self._is_alone():
                storages.rewrite(self.storage, lambda rows: compaction.follow(rows, moves, reach))
        return bool(moves)

    def _warn_of_wrapping(self) -> None:
        self._warned = True
        leases = FolderListing(self.home, {}).leases.values()
        if not any(lease.prunes and lease.run == self.run for lease in leases):
            warn_once(
                (self.run, "wraps"),
                f"The buffer is writing over old rows, but their videos stay in {self.home}, which "
                "will keep growing. Call recorder.prune_with(buffer) to delete them.",
            )

    # Forks.

    def _recorded(self) -> Needs:
        """The run's segments, with those that the windows of open episodes will come to see."""
        ahead = math.ceil(self.options.reach / (self.options.segment_frames or SHORTEST_SEGMENT))
        segments: set[Segment] = set()
        for (track, number), listed in list_segments(self.home).items():
            if listed.run == self.run:
                segments.update(Segment(track, number + step) for step in range(ahead + 1))
        return {self.home: frozenset(segments)}

    def for_child(self) -> Leases:
        shared = self.storage is not None and storages.is_shared(self.storage)
        leases = Leases(self.home, self.run if shared else new_run(), in_buffer=True)
        leases.announce(
            prunes=self.leases.home.lease.prunes, memmap=self._memmap if shared else None
        )
        if not shared:  # The child's copy of the rows is a storage of its own.
            leases.add(holds.merged(self._recorded(), self.leases.needs()))
            leases.stored()
        return leases

    def forked(self, leases: Leases | None) -> None:
        super().forked(leases)
        if self.storage is not None and not storages.is_shared(self.storage):
            self._memmap = self.leases.home.lease.memmap
