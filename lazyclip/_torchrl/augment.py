"""`AugmentClipTransform`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase, is_tensor_collection

from lazyclip._reference.rows import integers
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.sharing import WorkerSeeds, for_workers
from lazyclip._runtime.versions import refuse_newer
from lazyclip._torchrl import reads
from lazyclip._torchrl.base import BufferTransform
from lazyclip._torchrl.entries import TRAJECTORY_KEYS, next_key, put, writable
from lazyclip._torchrl.slices import slice_lengths
from lazyclip.errors import LazyClipWarning, UsageError

# The columns of a clip's draws, each uniform on [0, 1).
_TOP, _LEFT, _DOWN, _RIGHT, _FLIP = range(5)

# Few operations take these types, and moving samples about depends only on their width.
_MOVED_AS = {torch.uint16: torch.int16, torch.bool: torch.uint8}


class AugmentClipTransform(BufferTransform):
    """Crops, shifts and flips decoded frames at random, with one draw for each clip.

    A clip is one entry along the first batch dimension: all of its window, its time steps, its
    keys and its next frames. In a buffer that samples slices, each slice is a clip.

    Args:
        in_keys: Where the `[..., C, H, W]` frames are. A decoded `("next", key)` goes with each.
        out_keys: Where the results go. By default, in place of the frames.
        crop: `(height, width)`, or one number for a square, to cut out of each frame.
        shift: Move by up to this many pixels each way, repeating the frame's edge.
        flip: The chance of mirroring left to right. True means 0.5.
        slice_len: How many consecutive entries make one clip. By default, as the buffer samples.
        train: If false, take the centre crop and do nothing else.
        seed: For draws of its own. By default they follow `torch.manual_seed`.
    """

    _works_row_by_row = _includes_next = True

    def __init__(
        self,
        *,
        in_keys: Sequence[NestedKey],
        out_keys: Sequence[NestedKey] | None = None,
        crop: int | Sequence[int] | None = None,
        shift: int = 0,
        flip: float = 0.0,
        slice_len: int | None = None,
        train: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.crop = None
        if crop is not None:
            sides = integers(crop, "crop")
            if sides.shape not in ((), (2,)) or sides.min() < 1:
                raise UsageError(f"crop must be (height, width), both above 0; got {crop!r}.")
            self.crop = tuple(np.broadcast_to(sides, 2).tolist())
        self.shift = whole_number("shift", shift, 0)
        self.flip = 0.5 if flip is True else float(flip)
        if not 0 <= self.flip <= 1:
            raise UsageError(f"flip is a chance between 0 and 1, got {flip}.")
        self.slice_len = None if slice_len is None else whole_number("slice_len", slice_len, 1)
        # Not nn.Module's `training`: a replay buffer calls eval() on its transforms.
        self._random = bool(train)
        self._generator: torch.Generator | None = None
        self._worker_seeds = None if seed is None else WorkerSeeds()
        if seed is not None:
            self._generator = torch.Generator().manual_seed(whole_number("seed", seed, 0))

    def get_extra_state(self) -> dict[str, Any]:
        # A stored format, in checkpoints and in pickles, so it holds plain values.
        place = None if self._generator is None else self._generator.get_state().numpy().data.hex()
        return {"_format": self._newest_format, "_generator": place}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        refuse_newer("This transform", state["_format"], self._newest_format)
        if state["_generator"] is not None:
            place = torch.frombuffer(bytearray.fromhex(state["_generator"]), dtype=torch.uint8)
            self._generator = torch.Generator().set_state(place)
            self._worker_seeds = getattr(self, "_worker_seeds", None) or WorkerSeeds()

    def __getstate__(self) -> dict[str, Any]:
        seeds = for_workers(getattr(self, "_worker_seeds", None))
        return super().__getstate__() | self.get_extra_state() | {"_worker_seeds": seeds}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.set_extra_state(state)

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not is_tensor_collection(tensordict):
            raise TypeError(
                f"AugmentClipTransform takes a tensordict, got {type(tensordict).__name__}. Its "
                "batch size says where one clip ends and the next begins."
            )
        draws = self._draws_for(tensordict)
        results = {}
        pairs = dict(zip(self.in_keys, self.out_keys, strict=True))
        following = {next_key(key): next_key(out_key) for key, out_key in pairs.items()}
        for key, out_key in (following | pairs).items():
            frames = self._entry(tensordict, key, optional=key not in pairs)
            if isinstance(frames, torch.Tensor) or (key in pairs and frames is not None):
                _check_frames(frames, key, tensordict.ndim)
                results[out_key] = self._augment(frames, draws, key)
        return put(writable(tensordict), results)

    def _draws_for(self, data: TensorDictBase) -> np.ndarray:
        """A row for each of the equal parts of the batch."""
        read = reads.current()
        follows_sampler = self.slice_len is None and self._random and data.ndim
        if follows_sampler and read is not None and read.batch_size is not None:
            lengths = slice_lengths(read, self, data)
            if lengths is not None:
                draws = self._draw(len(lengths))
                return draws if len(set(lengths)) == 1 else draws.repeat(lengths, axis=0)
        return self._draw(self._count_clips(data))

    def _count_clips(self, data: TensorDictBase) -> int:
        if not data.ndim:
            return 1
        rows = data.shape[0]
        if self.slice_len is None:
            if data.names[0] == "time":
                return 1
            if self._random and data.ndim == 1 and reads.current() is None:
                _warn_of_slices(data)
            return rows
        if data.ndim > 1 and data.shape[1] == self.slice_len:  # The sampler has split them.
            return rows
        if rows % self.slice_len:
            raise UsageError(
                f"A batch of {rows} does not split into slices of slice_len={self.slice_len}. If "
                'their lengths vary, give the SliceSampler output_layout="batch_time".'
            )
        return rows // self.slice_len

    def _draw(self, clips: int) -> np.ndarray:
        if not self._random:
            return np.tile([0.5, 0.5, 0.5, 0.5, 1.0], (clips, 1))
        if self._generator is not None and self._worker_seeds:
            self._worker_seeds.reseed(self._generator)
        entropy = [int(torch.randint(2**62, (), generator=self._generator, device="cpu"))]
        return np.random.default_rng(entropy).random((clips, 5))

    def _augment(self, frames: torch.Tensor, draws: np.ndarray, key: NestedKey) -> torch.Tensor:
        full = np.array(frames.shape[-2:])
        size = tuple(self.crop or full.tolist())
        if (full < size).any():
            raise UsageError(
                f"crop={size} is larger than the {full[0]}x{full[1]} frames at {key!r}. Frames "
                "must be [..., C, H, W]; to enlarge them, decode with size=."
            )
        result = frames.new_empty((*frames.shape[:-2], *size))
        if not result.numel():
            return result
        corners = (draws[:, [_TOP, _LEFT]] * (full - size + 1)).astype(int)
        corners += (draws[:, [_DOWN, _RIGHT]] * (2 * self.shift + 1)).astype(int) - self.shift
        source, target = (
            t.view(_MOVED_AS[t.dtype]) if t.dtype in _MOVED_AS else t for t in (frames, result)
        )
        source, target = (t.reshape(len(draws), -1, *t.shape[-2:]) for t in (source, target))
        flips = (draws[:, _FLIP] < self.flip).tolist()
        for clip, (top, left) in enumerate(corners.tolist()):
            rows, above, below = _overlap(top, source.shape[2], size[0])
            columns, before, after = _overlap(left, source.shape[3], size[1])
            cut, margins = source[clip, :, rows, columns], (before, after, above, below)
            if any(margins):
                cut = torch.nn.functional.pad(cut, margins, "replicate")
            target[clip] = cut.flip(-1) if flips[clip] else cut
        return result


def _check_frames(frames: Any, key: NestedKey, batch_dims: int) -> None:
    if not isinstance(frames, torch.Tensor):
        raise TypeError(
            f"AugmentClipTransform expected frames at {key!r}, got {type(frames).__name__}. "
            "Decode that key first, with DecodeVideoTransform."
        )
    shape = frames.shape[batch_dims:]
    if len(shape) < 2 or (len(shape) > 2 and shape[-1] in (1, 3) and shape[-3] > 4):
        raise UsageError(
            f"The frames at {key!r} are {list(frames.shape)}, but must be [..., C, H, W]. If their "
            "channels come last, call movedim(-1, -3)."
        )


def _overlap(start: int, have: int, want: int) -> tuple[slice, int, int]:
    """Of `want` places from `start`: those among `have` from 0, and the counts before and after."""
    start = min(max(start, 1 - want), have - 1)  # Any further out, it is all edge just the same.
    first, stop = max(start, 0), min(start + want, have)
    return slice(first, stop), first - start, start + want - stop


def _warn_of_slices(data: TensorDictBase) -> None:
    """Outside a buffer there is no sampler to ask, so look for the pattern of its slices."""
    for key in TRAJECTORY_KEYS:
        ids = data.get(key, None)
        if isinstance(ids, torch.Tensor) and ids.numel() == len(data) >= 24:
            changes = (np.flatnonzero(np.diff(ids.numpy(force=True).ravel())) + 1).tolist()
            period = math.gcd(len(data), *changes)
            if period > 1 and len(changes) > 1:
                warnings.warn(
                    f"This batch looks like slices of {period} steps, but each step gets its own "
                    "crop, shift and flip. Pass AugmentClipTransform the sampler's slice_len, or "
                    "slice_len=1 if the steps are independent.",
                    LazyClipWarning,
                    stacklevel=2,
                )
            return


AugmentClipTransform.__module__ = "lazyclip"  # So that pickles hold the public name.
