"""One pass over all stored steps: what each entry is, its numbers, and which frames are equal."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np
from tensordict import NestedKey, unravel_key

from lazyclip._io.progress import progress
from lazyclip._observations.episodes import END_FLAGS
from lazyclip._torchrl.saving import naming, stacks
from lazyclip._torchrl.saving.floats import FloatFrames
from lazyclip._torchrl.saving.stored import Key, StoredSteps
from lazyclip._writing import pixels
from lazyclip._writing.kinds import StatedKinds
from lazyclip.errors import UsageError

_NEVER_OBSERVED = (*END_FLAGS, "reward", "action")
_MOST_STEPS_READ = 4096


def as_key(key: NestedKey) -> Key:
    key = unravel_key(key)
    return (key,) if isinstance(key, str) else key


def shown(key: Key) -> str:
    return repr(key[0] if len(key) == 1 else key)


def chosen(option: str, asked: Sequence[NestedKey], choices: Sequence[Key]) -> list[Key]:
    keys = [as_key(key) for key in ([asked] if isinstance(asked, str) else asked)]
    unknown = [key for key in keys if key not in choices]
    if unknown:
        listed = ", ".join(map(shown, choices))
        raise UsageError(f"{option} names {shown(unknown[0])}, but the choices are {listed}.")
    return keys


def _mask_of(key: Key) -> Key:
    return (*key[:-1], f"{key[-1]}_is_pad")


def _digests(arrays: list[np.ndarray], count: int) -> list[bytes]:
    hashes = [hashlib.sha1(usedforsecurity=False) for _ in range(count)]
    for array in arrays:
        flat = np.ascontiguousarray(array).reshape(len(array), -1)
        for running, row in zip(hashes, flat, strict=True):
            running.update(row.data)
    return [running.digest() for running in hashes]


class BufferContents:
    """Attributes:
    cameras: Their keys, which are not under "next".
    columns: The other entries, for all steps. A window is reduced to its present step.
    own: The keys of a dataset's indices and timestamps, by name, if the steps are a dataset's.
    observed: The cameras and columns that have a value under "next" too.
    before, after: A digest of those for each step, and of their next values.
    """

    def __init__(
        self, steps: StoredSteps, cameras: Sequence[NestedKey] | None, stated: StatedKinds
    ) -> None:
        # The newest step, since a recorder may have taken a few to see that it has stacks.
        first = steps.read(np.array([len(steps) - 1]))
        self.stated, self.dtypes = stated, steps.dtypes
        for key, kind in stated.by_name.items():
            chosen(kind, [key], [key for key in first if first[key].ndim > 2])
        masks = {key: _mask_of(key) for key in first if _mask_of(key) in first}
        framed = [key for key in first if self._is_camera(key, first[key], steps, key in masks)]
        roots = [key for key in framed if key[0] != "next"]
        lone = [key for key in framed if key[0] == "next" and key[1:] not in first]
        if cameras is not None:
            choices = [key for key in first if key[0] != "next" and first[key].ndim > 2]
            roots = chosen("cameras", cameras, choices)
        elif lone:
            raise UsageError(f"{shown(lone[0])} has no frame before it. Remove it, or add that.")
        self.cameras = roots
        self.unwanted = [key for key in framed if key[0] != "next" and key not in roots]
        self.floats = {k: FloatFrames(self.dtypes[k]) for k in roots if first[k].dtype.kind == "f"}
        self.frame_shapes = {key: first[key].shape[2:] for key in roots if key in masks}
        skipped = {*framed, *roots, *(("next", *key) for key in roots), *masks.values()}
        kept = [key for key in first if key not in skipped and first[key].size]
        self.observed = [
            key
            for key in (*roots, *kept)
            if ("next", *key) in first and key[-1] not in _NEVER_OBSERVED
            if first[key].dtype != object and first[key].shape == first[("next", *key)].shape
        ]
        self._stacks = {
            key: stacks.CameraStack(shown(key), first[key].shape[1:], steps.stackings.get(key))
            for key in roots
            if key not in masks
        }
        self.before: list[bytes] = []
        self.after: list[bytes] = []
        # A window and its next one can differ in what lies ahead, so only the step itself counts.
        # Which offset that is shows once all steps are read. Until then, each has its digests.
        self._offsets: dict[Key, list[tuple[list[bytes], list[bytes]]]] = {
            key: [([], []) for _ in range(first[key].shape[1])]
            for key in self.observed
            if key in masks and first[masks[key]].ndim == 2
        }
        blocks: dict[Key, list[np.ndarray]] = {key: [] for key in kept}
        padded = {key: np.zeros(first[mask].shape[1:], bool) for key, mask in masks.items()}
        length = min(
            _MOST_STEPS_READ, pixels.block_length(sum(v.nbytes for v in first.values()) // 4)
        )
        with progress("Reading steps", len(steps), "step") as advance:
            for start in range(0, len(steps), length):
                block = steps.read(np.arange(start, min(len(steps), start + length)))
                odd = block.keys() ^ first.keys()
                if odd:
                    raise UsageError(f"Only some steps have {shown(min(odd))}. Remove it first.")
                self._observe(block)
                for key, mask in masks.items():
                    padded[key] |= block[mask].any(0)
                for key in kept:
                    blocks[key].append(block[key])
                advance(min(length, len(steps) - start))
        # Under "next", a mask marks more: the step after the last is padding too.
        self._slots = {
            key: _present(key, padded.get(key[1:] if key[0] == "next" else key, padded[key]))
            for key in padded
        }
        for key, offsets in self._offsets.items():
            for digests, own in zip(
                (self.before, self.after), offsets[self._slots[key]], strict=True
            ):
                digests[:] = map(bytes.__add__, digests, own)
        self._offsets.clear()
        self.columns = {key: self.present(key, np.concatenate(blocks.pop(key))) for key in kept}
        self.own = naming.own_keys(self.columns, steps.mixture)

    def _is_camera(self, key: Key, first: np.ndarray, steps: StoredSteps, is_window: bool) -> bool:
        stated = self.stated.by_name.get(key[1:] if key[0] == "next" else key)
        shape, is_decoded = first.shape[1 + is_window :], key in steps.decoded
        return stacks.looks_like_frames(".".join(key), shape, first.dtype, stated, is_decoded)

    def _observe(self, block: dict[Key, np.ndarray]) -> None:
        if self.observed:
            following = {
                k: block[("next", *k)].astype(block[k].dtype, copy=False) for k in self.observed
            }
            single = [key for key in self.observed if key not in self._offsets]
            count = len(block[self.observed[0]])
            self.before += _digests([block[key] for key in single], count)
            self.after += _digests([following[key] for key in single], count)
            for key, offsets in self._offsets.items():
                for at, (before, after) in enumerate(offsets):
                    before += _digests([block[key][:, at]], count)
                    after += _digests([following[key][:, at]], count)
        for key, floats in self.floats.items():
            floats.observe(block[key])
            if key in self.observed:
                floats.observe(block[("next", *key)])
        for key, stack in self._stacks.items():
            if key in self.observed:
                stack.observe(block[key], block[("next", *key)])
            else:
                stack.observe(block[key][:-1], block[key][1:])

    def settle_stacks(self) -> list[Key]:
        """Returns the keys of windows, of which only the step's own entry is saved."""
        for key, stack in self._stacks.items():
            stack.settle()
            self.frame_shapes[key] = stack.frame_shape
        return [key for key in self._slots if key[0] != "next"]

    def present(self, key: Key, rows: np.ndarray) -> np.ndarray:
        """Of a window or a stack, the step itself."""
        if key in self._slots:
            return rows[:, self._slots[key]]
        return self._stacks[key].frames(rows)[-1] if key in self._stacks else rows

    def stacking(self, key: Key) -> tuple[int, int, bool]:
        return self._stacks[key].layout if key in self._stacks else (1, 0, False)

    def unstacked(self, key: Key, row: np.ndarray) -> np.ndarray:
        return np.concatenate(self._stacks[key].frames(row))

    def refuse_broken_stacks(self, key: Key, block: dict[Key, np.ndarray]) -> None:
        """`block` has consecutive steps of one episode."""
        if key in self._stacks and key in self.observed:
            self._stacks[key].refuse_broken(block[key], block[("next", *key)])
        elif key in self._stacks:
            self._stacks[key].refuse_broken(block[key][:-1], block[key][1:])


def _present(key: Key, ever_padded: np.ndarray) -> int:
    """Every other offset reaches out of an episode somewhere."""
    if ever_padded.ndim != 1 or ever_padded.all():
        raise UsageError(
            f"{shown(key)} is a window that lacks the step itself. Save a buffer without offsets "
            "or delta_timestamps."
        )
    return int(np.flatnonzero(~ever_padded)[-1])
