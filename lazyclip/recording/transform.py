"""`RecordVideoTransform`. Pickled buffers name this module, so the class must stay here."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import (
    LazyStackedTensorDict,
    NestedKey,
    TensorDict,
    TensorDictBase,
    lazy_stack,
    unravel_key,
)
from torchrl.data import TensorStorage

from lazyclip._codec.encoder import Coding
from lazyclip._decode.reader import Reader
from lazyclip._index.index import Ints
from lazyclip._io import paths
from lazyclip._reference.rows import Rows
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.process import warn_once
from lazyclip._sources.track import VERSION
from lazyclip.errors import BackendError, UsageError
from lazyclip.recording import calls, neighbours, playback
from lazyclip.recording.lifecycle import SessionTransform
from lazyclip.recording.steps import Circumstances, Steps
from lazyclip.recording.writer import Fields, Options
from lazyclip.ref import from_fields, holds_references
from lazyclip.transforms import torchrl_private
from lazyclip.transforms.base import Outputs
from lazyclip.transforms.entries import key_list, next_key, offsets_per_key, put, put_frames

# Frames kept on either side of a step, whatever `offsets` is, for other readers' windows.
_LEAST_REACH = 16
_CPU = torch.device("cpu")


class RecordVideoTransform(SessionTransform):
    """Stores the pixels added to a replay buffer as video, and decodes them on sampling.

    The storage holds one reference per step and camera. `("next", key)` is recorded and restored
    with each key. A row can be sampled, from any process, as soon as it has been added.

    Args:
        directory: The local or mounted folder for the videos. It may hold other files.
        in_keys: Where the observations are: frames or stacks of them, of any dtype and with any
            channels. They come back in the same shape and dtype.
        codec: "delta", which is quickest for simulators, or the video codecs "h264", "vp9" and
            "ffv1". With those, uint16 depth uses FFV1, and what video can't hold uses delta.
        crf: Makes uint8 gray and RGB lossy. Lower is better and larger: 1 to 51 for H.264, and to
            63 for VP9.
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
    _loads = 0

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
        _watch_buffers()

    def close(self) -> None:
        """Finish the open segments. Rows stay readable, and later ones begin new episodes."""
        self._session.close()

    @torch.compiler.disable
    def _inv_call(self, tensordict: Any) -> Any:
        if tensordict is None:  # An n-step transform is holding all the rows back.
            return None
        parts = _unequal_parts(tensordict)
        if parts is None:
            return super()._inv_call(tensordict)
        if any(holds_references(part.get(key, None)) for part in parts for key in self.in_keys):
            parts = [self._inv_call(part) for part in parts]
        else:
            self._session.tick()
            parts = self._record_parts(parts)
        return parts if isinstance(tensordict, list) else lazy_stack(parts, tensordict.stack_dim)

    def _record(self, tensordict: TensorDictBase) -> Any:
        if not tensordict.batch_size.numel():
            return None if self._keys_with_pixels(tensordict, False) else tensordict
        return self._record_parts([tensordict])[0]

    def _keys_with_pixels(self, data: TensorDictBase, assigned: bool) -> list[NestedKey]:
        keys = []
        for key in self.in_keys:
            value = self._entry(data, key, optional=assigned)
            if value is None and assigned and data.get(next_key(key), None) is not None:
                raise UsageError(
                    f"{next_key(key)!r} is stored with {key!r}, and can't be assigned alone. "
                    "Assign both, or neither."
                )
            if value is not None and not holds_references(value):
                keys.append(key)
        return keys

    def _record_parts(self, parts: list[TensorDictBase]) -> list[TensorDictBase]:
        write = calls.current_write()
        assigned = write is not None and write.index is not None
        keys = self._keys_with_pixels(parts[0], assigned)
        if not keys:
            return parts
        history = {
            key: max(0, -int(offsets.min()))
            for key, offsets in zip(self.in_keys, self._offsets, strict=True)
            if offsets is not None
        }
        given = Circumstances(self._traj_key, history, self._reader.size is not None, self._loads)
        containers = self._session.containers if write is None else [write.buffer.transform]
        given.held_back = neighbours.check(self, containers)
        if write is not None:
            given.assigned = assigned
            given.scattered = assigned and not _is_run(write.index)
            given.stored = lambda key: playback.stored_kind(write.buffer.storage, key)
        written = self._session.write(Steps(parts, keys, given))
        if write is not None:
            write.if_it_fails.append(written.disown)
        for cause in sorted(written.splits) if history else ():
            warn_once(
                (self._session.run, cause),
                f"{cause}, so an episode in {self._settings.folder} was split. Every frame is "
                "stored, but offsets= pads at the split as it does at a reset.",
            )
        # Without a device, a tensor storage would copy each reference before it wrote it. With
        # one, a list storage could not stack it with the references that it was given or loaded.
        copies = write is not None and isinstance(
            torchrl_private.storage_of(write.buffer), TensorStorage
        )
        pairs = zip(parts, written.references, strict=True)
        return [_with_references(*pair, _CPU if copies else None) for pair in pairs]

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if write := calls.current_write():
            self._refuse_pixels(write)
        if self._decodes and (parts := _unequal_parts(tensordict)):
            return lazy_stack([self.forward(part) for part in parts], tensordict.stack_dim)
        if self._decodes:
            # A copy, because a storage may hand out its own rows.
            tensordict = put_frames(tensordict.clone(recurse=False), self._decode(tensordict))
        self._session.tick()
        return tensordict

    def _refuse_pixels(self, write: calls.Write) -> None:
        """Given a key or several indices, TorchRL reads the rows and assigns to what it gets."""
        named = unravel_key((write.index,)) if isinstance(write.index, str | tuple) else None
        if named is None or not self._decodes:
            return
        given = TensorDict({named: write.value} if named else write.value, [])
        for key in (*self.in_keys, *map(next_key, self.in_keys)):
            if given.get(key, None) is not None:
                raise UsageError(
                    f"buffer[{write.index!r}] = ... passes a buffer's transforms by, so the frames "
                    f"at {key!r} would be lost. Assign whole rows with a single index, as in "
                    "buffer[3:5] = rows, or leave the frames out."
                )

    def _with_goals(self, rows: TensorDictBase, key: NestedKey) -> TensorDictBase:
        """Decode `key` alone, for a buffer that takes goals straight from its storage."""
        if not self._decodes or key not in self.in_keys:
            return rows
        rows = rows.select(key)
        return put_frames(rows.clone(recurse=False), self._decode(rows, optional=True))

    def _outputs(self, out_key: NestedKey, rows: Rows, offsets: Ints | None) -> Outputs:
        return playback.with_next(out_key, rows, offsets)

    def _read(self, wanted: list[tuple[NestedKey, Rows]], device: Any) -> list[torch.Tensor]:
        return playback.read(self._reader, wanted, self.dtype, device)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self._loads += 1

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
        _watch_buffers()


def _watch_buffers() -> None:
    calls.watch_writes()
    torchrl_private.decode_hindsight_goals()


def _is_run(index: Any) -> bool:
    return isinstance(index, slice) and index.step in (None, 1)


def _with_references(
    rows: TensorDictBase, references: dict[NestedKey, Fields], device: torch.device | None
) -> TensorDictBase:
    rows = rows.exclude(*map(next_key, references))
    if not all(isinstance(key, str) for key in references):
        rows = rows.clone(recurse=False)  # Nested tensordicts are still the caller's.
    return put(rows, {key: from_fields(f, device=device) for key, f in references.items()})


def _unequal_parts(data: Any) -> list[TensorDictBase] | None:
    """The trajectories of a list or a lazy stack, if they differ in length."""
    parts = data.tensordicts if isinstance(data, LazyStackedTensorDict) else data
    if isinstance(parts, list) and all(isinstance(part, TensorDictBase) for part in parts):
        return parts if len({part.batch_size for part in parts}) > 1 else None
    return None


def _local_folder(directory: paths.PathLike) -> str:
    folder = paths.absolute(directory)
    if paths.is_url(folder):
        raise UsageError(
            "Recording appends to files, which a URL can't. Give a local or mounted folder."
        )
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise UsageError(f"{folder} is a file. Give a folder for the videos.")
    return folder
