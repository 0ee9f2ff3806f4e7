"""Reads a batch of steps: its frames, and the stretches in which one step follows another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase

from lazyclip._codec.base import Picture
from lazyclip._runtime.settings import MAX_FRAME_PIXELS
from lazyclip._sources.track import CHANNELS_FIRST, CHANNELS_LAST, NO_CHANNELS
from lazyclip.errors import UsageError
from lazyclip.transforms.entries import TRAJECTORY_KEYS, next_key

_END_FLAGS = ("done", "terminated", "truncated")


class Format(NamedTuple):
    """What all the frames under one key have in common."""

    key: NestedKey
    picture: Picture
    layout: int
    has_next: bool

    def __str__(self) -> str:
        height, width, channels, dtype, *_ = self.picture
        shape = ([channels, height, width], [height, width, channels], [height, width])[self.layout]
        return f"{self.key!r}: {dtype} {shape}, {'with' if self.has_next else 'without'} a next"


class Camera(NamedTuple):
    format: Format
    frames: np.ndarray  # [B, T, C, H, W], like the next.
    next: np.ndarray | None


class Stretch(NamedTuple):
    """Steps `start` to `stop` of one row of the batch, which are consecutive in one episode."""

    row: int
    start: int
    stop: int
    trajectory: int | None
    begins: bool  # It is known to begin an episode.
    ends: bool


def _describe(key: NestedKey, pixels: Any, batch: torch.Size) -> tuple[Picture, int]:
    if not isinstance(pixels, torch.Tensor) or pixels.is_nested:
        raise UsageError(
            f"{key!r} holds {type(pixels).__name__}, not a tensor of frames. Check in_keys."
        )
    if pixels.is_floating_point():
        raise UsageError(
            f"{key!r} is {pixels.dtype}, but video holds uint8 or uint16. Record the raw pixels, "
            "and put ToTensorImage after the recorder in the buffer: Compose(RecordVideoTransform"
            f"(...), ToTensorImage(in_keys=[{key!r}, {next_key(key)!r}])). If the policy needs "
            "floats, give the environment's ToTensorImage other out_keys, and drop those keys "
            "before storing."
        )
    if pixels.dtype not in (torch.uint8, torch.uint16):
        raise UsageError(f"{key!r} is {pixels.dtype}. Cast it to uint8, or to uint16 for depth.")
    shape = tuple(pixels.shape[len(batch) :])
    dtype, counts = ("uint8", (1, 3)) if pixels.dtype == torch.uint8 else ("uint16", (1,))
    if 0 not in shape:
        if len(shape) == 2:
            return Picture(shape[0], shape[1], 1, dtype), NO_CHANNELS
        if len(shape) == 3 and shape[0] in counts:
            return Picture(shape[1], shape[2], shape[0], dtype), CHANNELS_FIRST
        if len(shape) == 3 and shape[2] in counts:
            return Picture(shape[0], shape[1], shape[2], dtype), CHANNELS_LAST
    raise UsageError(
        f"{key!r} has {dtype} {list(shape)} for each step of a batch {list(batch)}. A frame is "
        "[H, W], [C, H, W] or [H, W, C], with 1 channel, or 3 for uint8. Give each camera its own "
        "key, drop any alpha channel, and stack frames with offsets= in place of CatFrames."
    )


class Steps:
    """Sees any batch as `[B, T]`. Time is the dimension named "time", or else the last."""

    def __init__(self, data: TensorDictBase, keys: Sequence[NestedKey], traj_key: Any) -> None:
        self._data, self._traj_key = data, traj_key
        self._batch = batch = data.batch_size or torch.Size([1])
        self._time = data.names.index("time") if "time" in data.names else len(batch) - 1
        self._others = (*batch[: self._time], *batch[self._time + 1 :])
        self.shape = (int(np.prod(self._others)), batch[self._time])
        self.cameras = [self._camera(key) for key in keys]

    def _grid(self, tensor: torch.Tensor) -> np.ndarray:
        array, inner = tensor.numpy(force=True), tensor.shape[self._data.ndim :]
        if self._time != len(self._batch) - 1:
            array = np.moveaxis(array, self._time, len(self._batch) - 1)
        return array.reshape(*self.shape, *inner)

    def as_given(self, grid: np.ndarray) -> np.ndarray:
        """From `[B, T]` back to the shape of the batch."""
        array = np.moveaxis(grid.reshape(*self._others, self.shape[1]), -1, self._time)
        return array.reshape(self._data.batch_size).copy()

    def _camera(self, key: NestedKey) -> Camera:
        pixels, following = self._data.get(key), self._data.get(next_key(key), None)
        picture, layout = _describe(key, pixels, self._data.batch_size)
        MAX_FRAME_PIXELS.check(picture.height * picture.width, repr(key))
        if following is not None:
            described = _describe(next_key(key), following, self._data.batch_size)
            if described != (picture, layout):
                raise UsageError(
                    f"{key!r} is {pixels.dtype} {list(pixels.shape)} but {next_key(key)!r} is "
                    f"{following.dtype} {list(following.shape)}. Apply the same transforms to both."
                )

        def planes(tensor: torch.Tensor) -> np.ndarray:
            grid = self._grid(tensor)
            if layout == CHANNELS_LAST:
                return grid.transpose(0, 1, 4, 2, 3)
            return grid[:, :, None] if layout == NO_CHANNELS else grid

        kind = Format(key, picture, layout, following is not None)
        return Camera(kind, planes(pixels), None if following is None else planes(following))

    def _flag(self, *choices: Sequence[NestedKey]) -> np.ndarray:
        """Where any flag is set, among the first of `choices` that the data has flags for."""
        for keys in choices:
            found = [self._data.get(key, None) for key in keys]
            if grids := [self._grid(f.bool()) for f in found if isinstance(f, torch.Tensor)]:
                # With a flag for each agent, the episode goes on until all of them are done.
                return np.any([grid.reshape(*self.shape, -1).all(-1) for grid in grids], axis=0)
        return np.zeros(self.shape, bool)

    def _trajectories(self) -> np.ndarray | None:
        for key in TRAJECTORY_KEYS if self._traj_key is None else [self._traj_key]:
            ids = self._data.get(key, None)
            if isinstance(ids, torch.Tensor) and ids.numel() == self._batch.numel():
                return self._grid(ids).reshape(self.shape)
        if self._traj_key is not None:
            raise UsageError(
                f"traj_key={self._traj_key!r} must name a tensor with one id for each step."
            )
        return None

    def pixels(self, row: int, step: int, *, following: bool = False) -> tuple[bytes, ...]:
        """What must be equal for one step to follow another."""
        return tuple(
            _memory((camera.next if following else camera.frames)[row, step], camera.format)
            for camera in self.cameras
            if camera.next is not None
        )

    def stretches(self) -> tuple[list[Stretch], bool]:
        """The stretches, and whether pixels alone cut one in the middle of an episode."""
        ends = self._flag([("next", flag) for flag in _END_FLAGS], _END_FLAGS)
        begins = self._flag(["is_init"])
        ids = self._trajectories()
        cuts = ends[:, :-1] | begins[:, 1:]
        if ids is not None:
            cuts |= ids[:, :-1] != ids[:, 1:]
        found, jumps = [], False
        for row, row_cuts in enumerate(cuts.tolist()):
            edges = [0]
            for step, cut in enumerate(row_cuts, 1):
                if cut or self.pixels(row, step - 1, following=True) != self.pixels(row, step):
                    edges.append(step)
                    jumps |= not cut and ids is not None
            for start, stop in zip(edges, [*edges[1:], self.shape[1]], strict=True):
                trajectory = None if ids is None else ids[row, start].item()
                flags = bool(begins[row, start]), bool(ends[row, stop - 1])
                found.append(Stretch(row, start, stop, trajectory, *flags))
        return found, jumps


def _memory(planes: np.ndarray, kind: Format) -> bytes:
    return (planes.transpose(1, 2, 0) if kind.layout == CHANNELS_LAST else planes).tobytes()
