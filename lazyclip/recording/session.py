"""One recorder's owners in one process: one for each storage that it serves, and a loose one."""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from typing import Any

from lazyclip._runtime.process import per_process
from lazyclip._sources import folder_lock
from lazyclip.errors import LazyClipWarning, UsageError, VideoNotFoundError
from lazyclip.recording import calls, holds, recovery
from lazyclip.recording.checkpoints import Saved
from lazyclip.recording.leases import Statement
from lazyclip.recording.owner import Owner
from lazyclip.recording.places import Place
from lazyclip.recording.pruning import Policy
from lazyclip.recording.steps import Steps
from lazyclip.recording.writer import Options, Writer, Written
from lazyclip.transforms import torchrl_private

# In the state of a storage that goes to a spawned process: its run, by the id of each session.
SHARED_RUNS = "_lazyclip_runs"


class Session:
    def __init__(self, options: Options, run: str) -> None:
        self.options, self.run = options, run  # Its owners' runs begin as `run` does.
        self.containers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.loose = Owner(options, holds.new_run(run))
        self.loose.statement.announce()
        folder_lock.enter(options.folder)
        self._owners: weakref.WeakKeyDictionary[Any, Owner] = weakref.WeakKeyDictionary()
        self._restored: Saved | None = None  # Until it is known which storage it is for.
        self.forked()
        registry().add(self)

    def forked(self) -> None:
        self._policies: weakref.WeakKeyDictionary[Any, Policy] = weakref.WeakKeyDictionary()
        self._turn = threading.RLock()

    def owner_of(self, buffer: Any) -> Owner:
        """That of the storage of a buffer that has this recorder."""
        storage = buffer.storage
        with self._turn:
            if (owner := self._owners.get(storage)) is None:
                shared = vars(storage).get(SHARED_RUNS, {}).pop(self.run, None)
                owner = Owner(self.options, shared or holds.new_run(self.run), buffer)
                registry().serve(storage, owner)
                self._owners[storage] = owner
                if buffer in self._policies:  # It was given another storage.
                    owner.prune_by(self._policies[buffer])
                owner.opened(joins=shared is not None or self._restored is not None)
        return owner

    def _writing_to(self) -> Owner | None:
        """The owner of the storage that the calling thread is adding or assigning rows to."""
        if (write := calls.current_write()) is None:
            return None
        if (owner := self._owners.get(torchrl_private.storage_of(write.buffer))) is not None:
            return owner
        return self.owner_of(write.buffer) if self in sessions_of(write.buffer) else None

    def _all(self) -> list[Owner]:
        with self._turn:
            return [*self._owners.values(), self.loose]

    def write(self, steps: Steps) -> Written:
        return (self._writing_to() or self.loose).write(steps)

    def tick(self) -> Owner:
        """Prune if it is time to. Returns the owner of any rows that are being written."""
        if (owner := self._writing_to()) is None:
            for each in self._all():
                each.tick()
            return self.loose
        if self._restored is not None:
            self.loaded(owner, raises=False)
        owner.tick()
        return owner

    def prune_with(self, buffer: Any, policy: Policy) -> None:
        owner = self.owner_of(buffer)
        if self._restored is not None:
            self.loaded(owner, raises=False)
        self._policies[buffer] = policy
        owner.prune_by(policy)

    def prune(self) -> int:
        if not self._policies:
            raise UsageError("Only the buffer knows what is needed. Call prune_with(buffer) first.")
        for owner in (owners := self._all()):
            owner.statement.stored()
        return sum(owner.prune() for owner in owners)

    def close(self) -> None:
        for owner in self._all():
            owner.writer.close()
        self.loose.writer.rows_stored()

    def checkpoint(self, pickling: object = None) -> dict[str, Any]:
        """The recorder's state. Asking for it is a save of all its storages, unless it is part
        of the save of one: a call on this thread, or the pickle whose token is `pickling`."""
        owners = [o for o in self._all() if o.is_saving() or o.is_pickled_in(pickling)]
        if not owners:
            for owner in (owners := self._all()):
                with owner.saving(pickling=pickling):
                    pass
        first, *rest = saved = [owner.saved for owner in owners if owner.saved]
        needs, runs = holds.merged(*(s.needs for s in saved)), [s.runs for s in rest if s.needs]
        if self._restored is not None:
            runs.append(self._restored.runs)
        return first._replace(needs=needs, runs=first.runs.union(*runs)).state(self.loose.home)

    def tie(self, path: str) -> None:
        for owner in self._all():
            owner.checkpoints.note_resumed()
        saved = [owner.checkpoints for owner in self._all() if owner.checkpoints.latest]
        if not saved:
            raise UsageError(
                f"This recorder has not been saved or loaded in this process, so {path} is not "
                "its checkpoint. Call keep_checkpoint(path) just after saving the buffer there."
            )
        place = Place.of(path, self.loose.home).as_it_is()
        # Of a recorder with several buffers, the others' latest saves may be there, or elsewhere.
        last = max(saved, key=lambda one: (bool(one.needs), one.latest and one.latest.noted))
        for checkpoints in saved:
            checkpoints.tie(place, only_there=checkpoints is last)

    def restore(self, state: dict[str, Any]) -> None:
        self._restored = saved = Saved.parse(state, self.loose.home)
        self.loose.statement.add(saved.needs)
        self.loose.statement.stored()

    @property
    def was_restored(self) -> bool:
        return self._restored is not None

    def loaded(self, owner: Owner, *, raises: bool) -> None:
        saved = self._restored
        owner.take_stock(saved)
        self._restored = None
        self.loose.statement.scan_begins()
        self.loose.statement.replace({})
        if fault := recovery.missing_frames(owner.storage, saved, self.options.reach):
            if raises:
                raise VideoNotFoundError(fault)
            warnings.warn(fault, LazyClipWarning, stacklevel=2)


def sessions_of(buffer: Any) -> list[Session]:
    found = (vars(one).get("_session") for one in torchrl_private.transforms_of(buffer))
    return list(dict.fromkeys(one for one in found if isinstance(one, Session)))


class _Registry:
    """The owners in this process. One lasts as long as its storage, even without its recorder."""

    def __init__(self) -> None:
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._owners: weakref.WeakKeyDictionary[Any, list[Owner]] = weakref.WeakKeyDictionary()
        self._prepared: dict[int, dict[Owner, Statement]] = {}  # By the thread that forks.
        # In a child: the parent's encoders, which it must never use or free.
        self._kept: list[Writer] = []

    def add(self, session: Session) -> None:
        self._sessions.add(session)

    def serve(self, storage: Any, owner: Owner) -> None:
        for other in (owners := self._owners.setdefault(storage, [])):
            other.siblings.add(owner)
            owner.siblings.add(other)
        owners.append(owner)

    def owners_of(self, storage: Any) -> list[Owner]:
        return self._owners.get(storage, [])

    def runs_of(self, storage: Any) -> dict[str, str]:
        return {s.run: s._owners[storage].run for s in self._sessions if storage in s._owners}

    def _all(self) -> list[Owner]:
        served = [owner for owners in list(self._owners.values()) for owner in owners]
        return served + [session.loose for session in list(self._sessions)]

    def before_fork(self) -> None:
        prepared = self._prepared[threading.get_ident()] = {}
        for owner in self._all():
            with contextlib.suppress(OSError):
                prepared[owner] = owner.for_child()

    def after_fork_in_parent(self) -> None:
        for statement in self._prepared.pop(threading.get_ident(), {}).values():
            statement.release()

    def after_fork_in_child(self) -> None:
        prepared = self._prepared.pop(threading.get_ident(), {})
        self._prepared.clear()
        for owner in self._all():
            self._kept.append(owner.writer)
            owner.forked(prepared.get(owner))
        for session in list(self._sessions):
            session.forked()


registry = per_process(_Registry, inherited=True)
