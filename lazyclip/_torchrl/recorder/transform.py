"""`RecordVideoTransform`."""

from __future__ import annotations

import dataclasses
import os
import secrets
import sys
import weakref
from collections.abc import Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase, lazy_stack
from torchrl.data import ReplayBuffer

from lazyclip._codec import delta
from lazyclip._codec.encoder import Coding
from lazyclip._decode.reader import Reader, Request
from lazyclip._index.index import Ints
from lazyclip._io import paths
from lazyclip._record import playback
from lazyclip._record.writer import LEAST_REACH, RecorderOptions
from lazyclip._reference.rows import References
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.sharing import for_workers
from lazyclip._sources.track import FAMILY_DIGITS
from lazyclip._torchrl import reads, torchrl_private, torn_rows, views
from lazyclip._torchrl import storage as storages
from lazyclip._torchrl.base import Outputs
from lazyclip._torchrl.entries import key_list, next_key, offsets_per_key, put, put_frames
from lazyclip._torchrl.recorder import editing, hooks, writes
from lazyclip._torchrl.recorder.registry import registry
from lazyclip._torchrl.recorder.storage_recorder import (
    NAME_A_FOLDER,
    Recorder,
    RecorderSetup,
    new_run,
)
from lazyclip._torchrl.recorder.storing import StoringTransform, unequal_parts
from lazyclip.errors import BackendError, UsageError
from lazyclip.ref import holds_references


class RecordVideoTransform(StoringTransform):
    """Stores the pixels added to a replay buffer as video, and decodes them on sampling.

    The storage holds one reference per step and camera. `("next", key)` is recorded and restored
    with each key. A row can be sampled, from any process, as soon as it has been added.

    Args:
        directory: A local or mounted folder for the videos, in which nothing is deleted before
            `prune_with`. By default they are in a temporary folder that goes with the buffer.
        in_keys: Where the observations are: frames or stacks of them, of any dtype and with any
            channels. They come back in the same shape and dtype.
        codec: "delta", which is quickest for simulators, or "h264", "vp9" or "ffv1", whose files
            play. With those, uint16 depth uses FFV1, and what video can't hold uses delta. By
            default "delta", or "h264" if `crf` is given.
        crf: Makes uint8 gray and RGB lossy. Lower is better and larger: 1 to 51 for H.264, and to
            63 for VP9.
        keyframe_interval: The most frames from one keyframe to the next. With video, longer gives
            smaller files and slower sampling. By default 8, or 32 for "delta".
        fps: The rate at which a player shows the frames.
        segment_frames: An environment's frames in each file. Pruning deletes whole files, so by
            default it is 1,024, or less for a small buffer that prunes.
        max_streams: The most episodes that can be in progress at once in flat batches. By
            default it grows with the number of environments.
        traj_key: Where trajectory ids are. By default `("collector", "traj_ids")`, `"traj_ids"`
            or `"episode"`, if one is there.
        decode: If false, samples keep their references, for another recorder to decode. This
            needs a `directory`.
        offsets: Frame offsets to stack on sampling, as in `DecodeVideoTransform`.
        device, dtype, size, num_threads, cache_bytes, backend: As in `DecodeVideoTransform`.
    """

    _newest_format = 2
    _if_no_references = "Give the buffer this transform before adding rows, first in its Compose."
    _keeps_assigned = True  # Whether numbers that differ from a stored record's were assigned.

    def __init__(
        self,
        directory: paths.PathLike | None = None,
        *,
        in_keys: Sequence[NestedKey],
        codec: str | None = None,
        crf: int | None = None,
        keyframe_interval: int | None = None,
        fps: float = 30,
        segment_frames: int | None = None,
        max_streams: int | None = None,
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
        if directory is None and not decode:
            raise UsageError(f"With decode=False, samples may outlast the buffer. {NAME_A_FOLDER}")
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
        if codec is None:
            codec = delta.NAME if crf is None else "h264"
        if keyframe_interval is None:
            keyframe_interval = 32 if codec == delta.NAME else 8
        if segment_frames is not None:
            segment_frames = whole_number("segment_frames", segment_frames, 1, 2**31 - 1)
        options = RecorderOptions(
            None if directory is None else _local_folder(directory),
            Coding(codec, crf, keyframe_interval, fps),
            segment_frames,
            None if max_streams is None else whole_number("max_streams", max_streams, 1),
            self._reader.num_threads,
            reach=max(farthest + 1, LEAST_REACH),
        )
        self._begin(options, family=new_run()[:FAMILY_DIGITS])

    def _begin(self, options: RecorderOptions, family: str, own_id: str | None = None) -> None:
        self._recipe = RecorderSetup(options, tuple(self.in_keys), family, self._decodes)
        self._id = own_id or secrets.token_hex(8)
        self._unattached: list[Recorder] = []  # A list, so that shallow copies share it.
        self._containers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._awaited: bytes | None = None
        hooks.install()
        torchrl_private.decode_hindsight_goals()

    def prune_with(self, buffer: ReplayBuffer, *, grace_seconds: float | None = None) -> None:
        """From now on, delete segments as `buffer` writes over their rows.

        Pruning runs in this process, as it adds rows or samples them. A recorder with no
        `directory` always prunes.

        Args:
            buffer: A buffer that has this transform.
            grace_seconds: How long a segment outlasts its last row, for batches that other
                processes have drawn. By default 30, or 0 if no other process uses the folder.
        """
        if torchrl_private.replay_lock(buffer) is None or self not in buffer.transform.modules():
            raise UsageError(
                "prune_with() needs the ReplayBuffer that has this very transform, in this "
                "process. Pass the transform to the buffer first."
            )
        if grace_seconds is not None and not grace_seconds >= 0:
            raise UsageError(f"grace_seconds must be 0 or more, got {grace_seconds!r}.")
        hooks.install()  # The buffer's class may be newer than the recorder.
        for recorder in hooks.recorders_for(self, buffer):
            recorder.prune_from_now_on(grace_seconds)

    def prune(self) -> int:
        """Prune now, without waiting for more rows, and return the bytes freed."""
        recorders = registry().of_transform(self._id)
        if not any(recorder.prunes for recorder in recorders):
            raise UsageError("Only the buffer knows what is needed. Call prune_with(buffer) first.")
        for recorder in recorders:
            recorder.leases.stored()
        return sum(recorder.prune() for recorder in recorders)

    def close(self) -> None:
        """Finish the open segments. Rows stay readable, and later ones begin new episodes."""
        for recorder in *registry().of_transform(self._id), *self._unattached:
            recorder.writer.close()
        for recorder in self._unattached:
            recorder.writer.rows_stored()

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        parts = unequal_parts(tensordict) if self._decodes else None
        if parts:
            return lazy_stack([self.forward(part) for part in parts], tensordict.stack_dim)
        read = reads.current()
        if self._decodes:
            frames = self._decode(tensordict)
            if tensordict.batch_size.numel():
                frames = self._as_views(read, tensordict, frames)
            elif read is not None:
                frames |= self._no_frames(read.member_with(self), tensordict.batch_size)
            # A copy, because a storage may hand out its own rows.
            tensordict = put_frames(tensordict.clone(recurse=False), frames)
        elif read is not None and storages.is_shared(torchrl_private.storage_of(read.buffer)):
            keys = [key for key in self.in_keys if holds_references(tensordict.get(key, None))]
            copies = {key: torn_rows.whole(tensordict.get(key), read, self) for key in keys}
            tensordict = put(tensordict.clone(recurse=False), copies)
        if writes.current() is None:
            for recorder in registry().of_transform(self._id):
                for each in recorder, *recorder.siblings:
                    each.tick()
        return tensordict

    def _no_frames(self, buffer: Any, shape: torch.Size) -> dict[NestedKey, Any]:
        """For a read of no rows: entries with the keys, shapes and dtypes of the buffer's."""
        if buffer is None or not len(buffer):
            return {}
        with torchrl_private.replay_lock(buffer):
            first = torchrl_private.buffer_rows(buffer, slice(1)).reshape(-1)[:1]
        frames = self._decode(first, optional=True)
        return {key: one.new_empty((*shape, *one.shape[1:])) for key, one in frames.items()}

    def _as_views(
        self, read: reads.Read | None, rows: TensorDictBase, frames: dict[NestedKey, Any]
    ) -> dict[NestedKey, Any]:
        """Where a raw buffer would hand out its own memory, have edits of `frames` stored."""
        as_recorded = self.device is None and self.dtype is None and self._reader.size is None
        if read is None or read.index is None or not as_recorded:
            return frames
        index = editing.view_index(read.buffer, read.index)
        if index is None or self not in torchrl_private.transforms_of(read.buffer):
            return frames
        pairs = zip(self.in_keys, self._offsets, strict=True)
        keys = [key for key, offsets in pairs if offsets is None and key in rows.keys(True)]
        names = frames.keys() & {*keys, *map(next_key, keys)}
        store = editing.ViewStore(index, rows, keys)
        return frames | views.watch(read.buffer, {name: frames[name] for name in names}, store)

    def _with_goals(self, rows: TensorDictBase, key: NestedKey) -> TensorDictBase:
        """Decode `key` alone, for a buffer that takes goals straight from its storage."""
        if not self._decodes or key not in self.in_keys:
            return rows
        rows = rows.select(key)
        return put_frames(rows.clone(recurse=False), self._decode(rows, optional=True))

    def _outputs(self, out_key: NestedKey, rows: References, offsets: Ints | None) -> Outputs:
        both = playback.with_next(out_key, rows, offsets)
        return zip((out_key, next_key(out_key)), both, strict=False)

    def _requests(self, wanted: list[tuple[NestedKey, References]]) -> list[Request]:
        return playback.requests(wanted, self.dtype)

    def _read(self, wanted: list[tuple[NestedKey, References]], device: Any) -> list[torch.Tensor]:
        return playback.read(self._reader, wanted, self.dtype, device)

    # Copies and checkpoints. A recorder has no state of its own: its storages carry the frames.

    def set_container(self, container: Any) -> None:
        super().set_container(container)
        if hasattr(container, "transforms"):
            self._containers.add(container)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.pop(prefix + "_extra_state", None)  # What earlier releases said of their holds.
        super()._load_from_state_dict(state, prefix, *rest)

    def __copy__(self) -> RecordVideoTransform:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def clone(self) -> RecordVideoTransform:
        twin = super().clone()
        twin._begin(self._recipe.options, self._recipe.family)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        options = self._recipe.options
        state = super().__getstate__()
        for name in "_recipe", "_unattached", "_containers", "_awaited":
            del state[name]
        return state | {
            "_settings": options._asdict() | {"coding": dataclasses.asdict(options.coding)},
            "_reader": for_workers(self._reader),
            "_family": self._recipe.family,
            # A process that is being started shares the buffer. Any other copy works apart.
            "_id": self._id if get_spawning_popen() else None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(dict(state))  # TorchRL changes it.
        fields = self.__dict__.pop("_settings")
        family = self.__dict__.pop("_family", None)
        if family is None:  # Format 1.
            run, saved = self.__dict__.pop("_session")
            self.__dict__.pop("_lazyclip_pickle", None)
            family = run[:FAMILY_DIGITS]
            self._keeps_assigned = (saved or {}).get("assigned", True)
        folder = fields["folder"]
        if folder is not None:
            folder = next(filter(os.path.isdir, paths.candidates(folder)), folder)
        options = RecorderOptions(
            **fields | {"folder": folder, "coding": Coding(**fields["coding"])}
        )
        self._reader = state.get("_reader") or Reader(**self._reading)
        self._begin(options, family, state.get("_id"))
        container = torchrl_private.pickled_container(state)
        if container is not None:
            self._containers.add(container)


def _local_folder(directory: paths.PathLike) -> str:
    folder = paths.absolute(directory)
    if paths.is_url(folder):
        raise UsageError(
            "Recording appends to files, which a URL can't. Give a local or mounted folder."
        )
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise UsageError(f"{folder} is a file. Give a folder for the videos.")
    return folder


RecordVideoTransform.__module__ = "lazyclip"  # So that pickles hold the public name.
