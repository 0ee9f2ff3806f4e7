"""`load_lerobot` and `LeRobotReplayBuffer`. Pickles name this module, so they must stay here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, NonTensorStack, TensorDict, TensorDictBase, unravel_key
from torchrl.data import ImmutableDatasetWriter, SliceSampler, TensorDictReplayBuffer, TensorStorage
from torchrl.envs.transforms import Compose

from lazyclip._io.paths import PathLike
from lazyclip._reference.rows import window_at
from lazyclip._runtime.versions import refuse_newer
from lazyclip.datasets.episodes import (
    Episodes,
    Key,
    check_options,
    observed,
    transitions_of,
    with_outcomes,
)
from lazyclip.datasets.lerobot.steps import read_steps, task_texts
from lazyclip.datasets.metadata import LeRobotMetadata, chosen
from lazyclip.errors import UsageError
from lazyclip.transforms.base import BufferTransform
from lazyclip.transforms.decode import DecodeVideoTransform
from lazyclip.transforms.entries import pad_key, writable

# Of a pickled buffer, which holds the attributes of its metadata and of the two transforms below.
_FORMAT = 1


def load_lerobot(
    root: PathLike,
    *,
    episodes: Iterable[int] | None = None,
    cameras: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    key_map: Mapping[str, NestedKey] | None = None,
    transitions: bool = False,
    last_step: str = "auto",
) -> TensorDict:
    """Read a LeRobot dataset (v2.0, v2.1 or v3.0) as steps, with a `VideoClipRef` per camera.

    Args:
        root: The dataset's folder or URL, which holds `meta/info.json`. It is never written to.
        episodes: The episodes to read, in this order. By default, all.
        cameras: The cameras to read, by LeRobot's names. By default, all.
        columns: The other columns to read. By default, all that hold numbers. The indices and
            `timestamp` always come. "task" adds the task's text to each step.
        key_map: From LeRobot's names to keys, in place of TorchRL's usual ones.
        transitions: Add next observations, and `reward`, `done`, `terminated` and `truncated`
            under "next". The reward is `next.reward`, else `next.success`, else 0.
        last_step: What becomes of an episode's last step, which has no next observation. "auto"
            keeps it if the dataset marks it as terminal, and drops it otherwise. "terminal"
            keeps it and marks it so. "drop" drops it.
    """
    check_options(transitions, last_step)
    metadata = LeRobotMetadata(root)
    steps = read_steps(metadata, episodes, cameras, columns, key_map)
    return transitions_of(steps, last_step, metadata.root) if transitions else steps.data


class LeRobotReplayBuffer(TensorDictReplayBuffer):
    """A read-only replay buffer over a LeRobot dataset, whose samples have decoded frames.

    `episodes`, `cameras`, `columns`, `key_map`, `transitions` and `last_step` are as in
    `load_lerobot`. `device`, `dtype`, `size`, `num_threads`, `cache_bytes` and `backend` are as in
    `DecodeVideoTransform`. Other keywords, such as `prefetch`, go to `TensorDictReplayBuffer`.

    Args:
        root: The dataset's folder or URL.
        batch_size: Steps per sample.
        slice_len: Sample runs of this many consecutive steps, end to end in a flat batch.
        delta_timestamps: From LeRobot's name of a column or camera to offsets in seconds. That
            entry becomes a window, `[batch, T, ...]`, with the mask `<key>_is_pad` beside it.
        tolerance_s: How far an offset may lie from a whole number of steps.
        decode_video: If false, samples hold references in place of frames.
        transform: Applied to samples after decoding.

    Attributes:
        metadata: The dataset's `LeRobotMetadata`, with its tasks and statistics.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        batch_size: int | None,
        slice_len: int | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        tolerance_s: float = 1e-4,
        episodes: Iterable[int] | None = None,
        cameras: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        key_map: Mapping[str, NestedKey] | None = None,
        transitions: bool = False,
        last_step: str = "auto",
        decode_video: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        size: Sequence[int] | None = None,
        num_threads: int | None = None,
        cache_bytes: int = 0,
        backend: str = "auto",
        transform: Any = None,
        **kwargs: Any,
    ) -> None:
        check_options(transitions, last_step)
        if slice_len is not None:
            if kwargs.get("sampler") is not None:
                raise UsageError("slice_len makes its own sampler. Pass one or the other.")
            if slice_len < 1 or (batch_size or 0) % slice_len:
                raise UsageError(
                    f"batch_size counts steps, so it must be a multiple of slice_len; got "
                    f"{batch_size} and {slice_len}."
                )
        metadata = LeRobotMetadata(root)
        offsets = {
            name: _in_steps(name, seconds, metadata.fps, tolerance_s)
            for name, seconds in (delta_timestamps or {}).items()
        }
        steps = read_steps(metadata, episodes, cameras, columns, key_map)
        loaded = [name for name in steps.keys if name != "task"]
        chosen("delta_timestamps", list(offsets), loaded, f"the columns read from {metadata.root}")
        data = with_outcomes(steps, last_step, metadata.root)[0] if transitions else steps.data
        following = observed(steps) if transitions else []
        windows = {steps.keys[name]: values for name, values in offsets.items()}
        chain = [_Neighbours(steps, windows, following)] if windows or following else []
        if "task_index" in steps.keys and data.get(steps.keys["task"], None) is None:
            chain.insert(0, _TaskText(metadata, steps))
        frames = [steps.keys[camera] for camera in steps.cameras]
        frames += [("next", *key) for key in frames if key in following]
        if decode_video and frames:
            options: dict[str, Any] = dict(device=device, dtype=dtype, size=size, backend=backend)
            options |= dict(num_threads=num_threads, cache_bytes=cache_bytes)
            chain.append(DecodeVideoTransform(in_keys=frames, **options))
        if slice_len is not None:
            kwargs["sampler"] = _slices(data, steps.keys["episode_index"], slice_len, windows)
        super().__init__(
            storage=TensorStorage(data),
            writer=ImmutableDatasetWriter(),
            batch_size=batch_size,
            transform=Compose(*chain),
            **kwargs,
        )
        if transform is not None:
            self.append_transform(transform)
        self.metadata = metadata

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        refuse_newer("This buffer", state["_format"], _FORMAT)
        super().__setstate__(state)


def _in_steps(name: str, seconds: Any, fps: float, tolerance: float) -> torch.Tensor:
    times = torch.as_tensor(seconds, dtype=torch.float64, device="cpu")
    if times.ndim != 1 or not len(times):
        raise UsageError(f"delta_timestamps[{name!r}] must be a list of seconds, got {seconds}.")
    offsets = (times * fps).round()
    between = times[~((offsets / fps - times).abs() <= tolerance)]
    if len(between):
        raise UsageError(
            f"delta_timestamps[{name!r}] has {between[0].item()} s, which is not a whole number "
            f"of steps at {fps:g} fps. Write offsets as steps / {fps:g}, or raise tolerance_s."
        )
    return offsets.long()


def _slices(
    data: TensorDictBase, episode: Key, slice_len: int, windows: Iterable[Key]
) -> SliceSampler:
    longest = int(data.get(episode).unique_consecutive(return_counts=True)[1].max())
    if slice_len > longest:
        raise UsageError(f"slice_len is {slice_len}, but the longest episode has {longest} steps.")
    # The sampler marks the end of each slice in these flags, which would replace a window of one.
    marks = {("next", name) for name in ("done", "terminated", "truncated")}.isdisjoint(windows)
    return SliceSampler(
        slice_len=slice_len,
        traj_key=unravel_key(episode),
        truncated_key=("next", "truncated") if marks else None,
        cache_values=True,
    )


class _TaskText(BufferTransform):
    """Looks up the task of each sampled step."""

    def __init__(self, metadata: LeRobotMetadata, steps: Episodes) -> None:
        super().__init__()
        self._metadata = metadata
        self._number, self._text = steps.keys["task_index"], steps.keys["task"]
        task_texts(metadata, steps.data.get(self._number).unique().numpy())

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensordict = writable(tensordict)
        numbers = tensordict.get(self._number)
        if not numbers.numel():
            return tensordict
        texts = task_texts(self._metadata, numbers.reshape(-1).numpy()).reshape(numbers.shape)
        if not numbers.ndim:
            return tensordict.set_non_tensor(self._text, texts.item())
        return tensordict.set(self._text, NonTensorStack.from_list(texts.tolist()))


class _Neighbours(BufferTransform):
    """Adds what other steps of the episode hold: windows, and next observations."""

    def __init__(
        self, steps: Episodes, windows: dict[Key, torch.Tensor], following: list[Key]
    ) -> None:
        super().__init__()
        self._windows, self._following = windows, following
        self._columns = {key: steps.data.get(key) for key in (*windows, *following)}
        self._episode, self._frame = steps.keys["episode_index"], steps.keys["frame_index"]
        order = np.argsort(steps.episodes)
        stops = np.cumsum(steps.lengths)
        self._episodes = torch.from_numpy(steps.episodes[order])
        self._bounds = torch.from_numpy(np.stack([stops - steps.lengths, stops - 1])[:, order])

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensordict = writable(tensordict)
        episodes, frames = (tensordict.get(key).numpy() for key in (self._episode, self._frame))
        first, last = self._bounds.numpy()[:, self._episodes.numpy().searchsorted(episodes)]
        rows = first + frames
        following = window_at(rows, [1], first, last + 1)[0][..., 0]
        wanted = [(key, key, rows) for key in self._windows]
        wanted += [(key, ("next", *key), following) for key in self._following]
        for key, out_key, taken in wanted:
            if key in self._windows:
                taken, is_pad = window_at(taken, self._windows[key].numpy(), first, last + 1)
                tensordict.set(pad_key(out_key), torch.from_numpy(is_pad))
            tensordict.set(out_key, self._columns[key][torch.as_tensor(taken)])
        return tensordict
