"""What TorchRL does to a recorder that bears on pruning: joining, saving, loading and copying."""

from __future__ import annotations

import os
from multiprocessing.context import get_spawning_popen
from typing import Any, Self

import torch
from tensordict import TensorDictBase, lazy_stack
from torchrl.data import ReplayBuffer

from lazyclip._io import paths
from lazyclip._reference.mend import resealed
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources.track import VERSION
from lazyclip.errors import UsageError
from lazyclip.recording import buffer_hooks, holds
from lazyclip.recording.buffer_usage import references_in
from lazyclip.recording.pruning import Policy
from lazyclip.recording.session import Session
from lazyclip.recording.writer import Options
from lazyclip.ref import holds_references
from lazyclip.transforms import torchrl_private
from lazyclip.transforms.base import DecodingTransform
from lazyclip.transforms.entries import put


class SessionTransform(DecodingTransform):
    """The half of `RecordVideoTransform` that looks after its `Session`."""

    _settings: Options
    _decodes: bool

    def _record(self, tensordict: TensorDictBase) -> Any:
        """The rows to store, with references in place of pixels."""
        raise NotImplementedError

    def _begin_session(self) -> None:
        buffer_hooks.install()
        self._session = Session(self._settings, holds.new_run())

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
                all. Each `dumps`, `state_dict` or pickle counts as one, once the next begins.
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
        buffer_hooks.install()  # The buffer's class may be newer than the recorder.
        self._session.prune_with(buffer, Policy(keep_checkpoints, grace_seconds, self._decodes))

    def prune(self) -> int:
        """Prune now, without waiting for more rows, and return the bytes freed."""
        return self._session.prune()

    def keep_checkpoint(self, path: paths.PathLike) -> None:
        """Tie the checkpoint that was last saved or loaded to `path`, its file or folder.

        Its frames are then kept until `path` is deleted or replaced, whatever `keep_checkpoints`
        is. Call this once the save is complete and has its final name.
        """
        name = paths.absolute(path)
        if paths.is_url(name) or not os.path.exists(name):
            raise UsageError(
                f"{name} is not a local file or folder. Call keep_checkpoint(path) after saving."
            )
        self._session.tie(os.path.realpath(name))

    @torch.compiler.disable
    def _inv_call(self, tensordict: Any) -> Any:
        if isinstance(tensordict, list) and all(isinstance(t, TensorDictBase) for t in tensordict):
            return list(self._inv_call(lazy_stack(tensordict)).unbind(0)) if tensordict else []
        if not isinstance(tensordict, TensorDictBase):
            raise UsageError(
                f"RecordVideoTransform records tensordicts, got {type(tensordict).__name__}. "
                "Convert the data first, as with to_tensordict()."
            )
        owner = self._session.tick()
        if references := list(references_in(tensordict)):
            for key in self.in_keys:
                value = tensordict.get(key, None)
                if holds_references(value) and (sealed := resealed(value)) is not value:
                    tensordict = put(tensordict.clone(recurse=False), {key: sealed})
            owner.receive(references)
        return self._record(tensordict)

    def set_container(self, container: Any) -> None:
        super().set_container(container)
        if hasattr(container, "transforms"):
            self._session.containers.add(container)

    def get_extra_state(self) -> dict[str, Any]:
        return self._session.checkpoint()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        refuse_newer("The checkpoint", state["version"], VERSION)
        self._session.restore(state)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def clone(self) -> Self:
        twin = super().clone()
        twin._session = Session(self._settings, holds.new_run(self._session.run))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # A process being started shares the buffer. Any other pickle is a buffer apart.
        token = None if get_spawning_popen() else buffer_hooks.pickle_token()
        saved = None if token is None else self._session.checkpoint(token)
        session = {"_session": (self._session.run, saved), buffer_hooks.PICKLE_TOKEN: token}
        return super().__getstate__() | session

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(dict(state))  # TorchRL changes it.
        self.__dict__.pop(buffer_hooks.PICKLE_TOKEN, None)

    def _resume_session(self, state: dict[str, Any]) -> None:
        """The last step of unpickling."""
        run, saved = state["_session"]
        buffer_hooks.install()
        self._session = Session(self._settings, run if saved is None else holds.new_run(run))
        if saved is not None:
            self.set_extra_state(saved)
        if (container := torchrl_private.pickled_container(state)) is not None:
            self._session.containers.add(container)
