"""`RecordVideoTransform`. Pickled buffers name this module, so the class must stay here."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import takewhile
from multiprocessing.context import get_spawning_popen
from typing import Any, Self

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase, lazy_stack
from torchrl.data import ReplayBuffer
from torchrl.envs.transforms import MultiStepTransform

from lazyclip._codec.encoder import Coding
from lazyclip._decode.reader import Reader
from lazyclip._index.index import Ints
from lazyclip._io import paths
from lazyclip._reference.rows import OPEN_END, Rows
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.process import warn_once
from lazyclip._runtime.versions import refuse_newer
from lazyclip._sources.address import RECORDING, Address
from lazyclip._sources.track import CHANNELS_FIRST, CHANNELS_LAST, NO_CHANNELS, VERSION, track_at
from lazyclip.errors import BackendError, UsageError
from lazyclip.recording import leases
from lazyclip.recording.session import Session
from lazyclip.recording.steps import Steps
from lazyclip.recording.writer import Options
from lazyclip.ref import from_fields, holds_references
from lazyclip.transforms import torchrl_private
from lazyclip.transforms.base import DecodingTransform, Outputs
from lazyclip.transforms.entries import key_list, next_key, offsets_per_key, put, put_frames

# Frames kept on either side of a step, whatever `offsets` is, for other readers' windows.
_LEAST_REACH = 16


class RecordVideoTransform(DecodingTransform):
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

    def close(self) -> None:
        """Finish the open segments. Rows stay readable, and later ones begin new episodes."""
        self._session.writer.close()

    @torch.compiler.disable
    def _inv_call(self, tensordict: Any) -> Any:
        if isinstance(tensordict, list) and all(isinstance(t, TensorDictBase) for t in tensordict):
            return list(self._inv_call(lazy_stack(tensordict)).unbind(0)) if tensordict else []
        if not isinstance(tensordict, TensorDictBase):
            raise UsageError(
                f"RecordVideoTransform records tensordicts, got {type(tensordict).__name__}. "
                "Convert the data first, as with to_tensordict()."
            )
        entries = {key: self._entry(tensordict, key) for key in self.in_keys}
        found = {key: value for key, value in entries.items() if value is not None}
        keys = [key for key, value in found.items() if not holds_references(value)]
        if not tensordict.batch_size.numel():
            return None if keys else tensordict
        steps = Steps(tensordict, keys, self._traj_key) if keys else None
        with self._session.receiving(found) if len(keys) < len(found) else nullcontext():
            self._session.pruner.tick()
            if steps is None:
                return tensordict
            self._check_order()
            written = self._session.write(steps)
        if any(offsets is not None for offsets in self._offsets):
            for cause in written.splits:
                warn_once(
                    (self._session.holder.run, cause),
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
        self._session.pruner.tick()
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
        return super().__getstate__() | {
            "_session": (self._session.holder.run, saved),
            "_settings": dataclasses.asdict(self._settings),
            "_reader": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        container = torchrl_private.pickled_container(state)
        super().__setstate__(state)
        (run, saved), fields = state["_session"], state["_settings"]
        folder = next(filter(os.path.isdir, paths.candidates(fields["folder"])), fields["folder"])
        self._settings = Options(
            **fields | {"folder": folder, "coding": Coding(**fields["coding"])}
        )
        self._reader = Reader(**self._reading)
        run = run if saved is None else leases.new_run(run)
        self._session = Session(self._settings, run, self._decodes)
        if saved is not None:
            self.set_extra_state(saved)
        if container is not None:
            self._session.joined(container)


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
