"""What TorchRL does to a recorder that bears on pruning: joining, saving, loading and copying."""

from __future__ import annotations

from contextlib import nullcontext
from multiprocessing.context import get_spawning_popen
from typing import Any, Self

import torch
from tensordict import TensorDictBase, lazy_stack
from torchrl.data import ReplayBuffer

from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources.track import VERSION
from lazyclip.errors import UsageError
from lazyclip.recording import leases
from lazyclip.recording.session import Session
from lazyclip.recording.writer import Options
from lazyclip.ref import holds_references
from lazyclip.transforms import torchrl_private
from lazyclip.transforms.base import DecodingTransform


class SessionTransform(DecodingTransform):
    """The half of `RecordVideoTransform` that looks after its `Session`."""

    _settings: Options
    _decodes: bool

    def _record(self, tensordict: TensorDictBase) -> Any:
        """The rows to store, with references in place of pixels."""
        raise NotImplementedError

    def _begin_session(self) -> None:
        self._session = Session(self._settings, leases.new_run(), self._decodes)

    def prune_with(
        self,
        buffer: ReplayBuffer,
        *,
        keep_checkpoints: int | None = None,
        grace_seconds: float | None = None,
    ) -> None:
        """From now on, delete segments as `buffer` writes over their rows.

        Pruning runs in this process, as it adds rows or samples them.

        Args:
            buffer: A buffer that has this transform.
            keep_checkpoints: How many of the latest checkpoints to keep frames for. By default,
                all. Each `dumps`, `state_dict` or pickle counts as one.
            grace_seconds: How long a segment outlasts its last row, for batches that other
                processes have drawn. By default 30, or 0 if no other process uses the folder.
        """
        if torchrl_private.replay_lock(buffer) is None or self not in buffer.transform.modules():
            raise UsageError(
                "prune_with() needs the ReplayBuffer that has this very transform, in this "
                "process. Pass the transform to the buffer first."
            )
        if keep_checkpoints is not None:
            whole_number("keep_checkpoints", keep_checkpoints, 0)
        if grace_seconds is not None and not grace_seconds >= 0:
            raise UsageError(f"grace_seconds must be 0 or more, got {grace_seconds!r}.")
        pruner = self._session.pruner
        pruner.keep_checkpoints, pruner.grace_seconds = keep_checkpoints, grace_seconds
        pruner.buffers.add(buffer)

    def prune(self) -> int:
        """Prune now, without waiting for more rows, and return the bytes freed."""
        if not self._session.pruner.buffers:
            raise UsageError("Only the buffer knows what is needed. Call prune_with(buffer) first.")
        return self._session.pruner.prune()

    @torch.compiler.disable
    def _inv_call(self, tensordict: Any) -> Any:
        if isinstance(tensordict, list) and all(isinstance(t, TensorDictBase) for t in tensordict):
            return list(self._inv_call(lazy_stack(tensordict)).unbind(0)) if tensordict else []
        if not isinstance(tensordict, TensorDictBase):
            raise UsageError(
                f"RecordVideoTransform records tensordicts, got {type(tensordict).__name__}. "
                "Convert the data first, as with to_tensordict()."
            )
        found = [tensordict.get(key, None) for key in self.in_keys]
        arriving = [value for value in found if holds_references(value)]
        with self._session.receiving(arriving) if arriving else nullcontext():
            self._session.tick()
            return self._record(tensordict)

    def set_container(self, container: Any) -> None:
        super().set_container(container)
        if hasattr(container, "transforms"):
            self._session.joined(container)

    def get_extra_state(self) -> dict[str, Any]:
        return {"version": VERSION, **self._session.checkpoint()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        refuse_newer("The checkpoint", state["version"], VERSION)
        self._session.restore(state)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def clone(self) -> Self:
        twin = super().clone()
        run = leases.new_run(self._session.holder.run)
        twin._session = Session(self._settings, run, self._decodes)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # A process being started shares the buffer. Any other pickle is a buffer apart.
        saved = None if get_spawning_popen() else self.get_extra_state()
        return super().__getstate__() | {"_session": (self._session.run, saved)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(dict(state))  # TorchRL takes entries out of it.

    def _resume_session(self, state: dict[str, Any]) -> None:
        """The last step of unpickling."""
        run, saved = state["_session"]
        run = run if saved is None else leases.new_run(run)
        self._session = Session(self._settings, run, self._decodes)
        if saved is not None:
            self.set_extra_state(saved)
        if (container := torchrl_private.pickled_container(state)) is not None:
            self._session.joined(container)
