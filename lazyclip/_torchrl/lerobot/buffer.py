"""`load_lerobot` and `LeRobotReplayBuffer`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDict
from torchrl.data import ImmutableDatasetWriter, SliceSampler, TensorDictReplayBuffer
from torchrl.envs.transforms import Compose

from lazyclip._decode.frame_cache import CacheInfo, FrameCache
from lazyclip._decode.reader import Reader
from lazyclip._io.paths import PathLike, absolute
from lazyclip._lerobot import loaded
from lazyclip._lerobot.metadata import LeRobotMetadata
from lazyclip._lerobot.mixture import Mixture
from lazyclip._lerobot.selection import Selection
from lazyclip._lerobot.selection_stats import statistics_of
from lazyclip._lerobot.transitions import check_options
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.sharing import WorkerSeeds
from lazyclip._runtime.versions import refuse_newer
from lazyclip._torchrl.lerobot import options, pickling, restore, torchrl_private
from lazyclip._torchrl.lerobot.columns import RestoreColumns, column_forms, restore_columns
from lazyclip._torchrl.lerobot.samples import AddNeighbours, Deliver, as_tensordict
from lazyclip._torchrl.torchrl_private import transforms_of
from lazyclip.errors import UsageError

# Of a pickled buffer. Format 1 holds every row, 2 our objects, and 3 their arguments.
_FORMAT = 3


def load_lerobot(
    root: PathLike,
    *,
    episodes: Iterable[int] | None = None,
    split: str | None = None,
    cameras: Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    key_map: Mapping[str, NestedKey] | None = None,
    transitions: bool = False,
    last_step: str = "auto",
    allow_misplaced_rows: bool = False,
) -> TensorDict:
    """Read a LeRobot dataset (v2.0, v2.1 or v3.0) as steps, with a `VideoClipRef` per camera.

    Args:
        root: The dataset's folder, URL or Hub id. It is never written to.
        episodes: The episodes to read, in this order. By default, all.
        split: Read only the episodes of this one of `LeRobotMetadata.splits`.
        cameras: The cameras to read, by LeRobot's names. By default, all.
        columns: The other columns to read. By default, all that hold numbers. The indices and
            `timestamp` always come. "task" adds the task's text to each step.
        key_map: From LeRobot's names to keys, in place of TorchRL's usual ones.
        transitions: Add next observations, and `reward`, `done`, `terminated` and `truncated`
            under "next". The reward is `next.reward`, else `next.success`, else absent.
        last_step: What becomes of an episode's last step, which may have no next observation.
            "auto" keeps it if it has one or is marked as terminal, and drops it otherwise.
            The mark is `next.terminated`, or else `next.done` without `next.truncated`. A terminal
            step with no next observation repeats its own. "terminal" keeps it and marks it so.
            "drop" drops it.
        allow_misplaced_rows: Go on, with a warning, where a video has spare frames and nothing
            says which they are. Rows may then get the frames of other steps.
    """
    check_options(transitions, last_step)
    choices: dict[str, Any] = dict(episodes=episodes, split=split, cameras=cameras, columns=columns)
    choices |= dict(key_map=key_map, allow_misplaced_rows=allow_misplaced_rows)
    ending = last_step if transitions else None
    selection = Selection(LeRobotMetadata(root), ending, shared=False, **choices)
    episode, row = selection.runs.locate(np.arange(selection.runs.total))
    entries = selection.rows(episode, row) | selection.neighbours(episode, row, windows={})
    loaded.remember(selection)
    steps = as_tensordict(entries, row.shape)
    restore_columns(steps, column_forms([selection]))
    return steps


class LeRobotReplayBuffer(TensorDictReplayBuffer):
    """A read-only replay buffer over LeRobot datasets, whose samples have decoded frames.

    It holds nothing for each step: columns are mapped from the cache folder, and references are
    made for the rows that are sampled.

    `episodes`, `split`, `cameras`, `columns`, `key_map`, `transitions`, `last_step` and
    `allow_misplaced_rows` are as in `load_lerobot`. `device`, `dtype`, `num_threads`,
    `cache_bytes`, `cache_dir` and `backend` are as in `DecodeVideoTransform`. Other keywords, such
    as `prefetch` and `sampler`, go to `TensorDictReplayBuffer`.

    Args:
        root: The dataset's folder, URL or Hub id; or a list of them. An item of the list may be a
            dict with "root", and that dataset's own `episodes`, `split`, `cameras`, `columns`,
            `key_map`, `tasks`, `step_mask`, `drop_n_last_frames` or `allow_misplaced_rows`.
        batch_size: Steps per sample.
        weights: Each dataset's share of the samples. By default, every step is equally likely.
        slice_len: Sample runs of this many consecutive steps, end to end in a flat batch. It must
            divide `batch_size`. Shorter episodes are skipped.
        delta_timestamps: From LeRobot's name of a column or camera to offsets in seconds. That
            entry becomes a window, `[batch, T, ...]`, with the mask `<key>_is_pad` beside it. In
            a mixture, offsets must be whole steps at every dataset's rate.
        tolerance_s: How far an offset may lie from a whole number of steps.
        tasks: Offer only the steps of these tasks, by text or by `task_index`.
        step_mask: A bool for each step of the whole dataset. Only the true ones are offered.
        drop_n_last_frames: Leave out this many steps at the end of each episode. Windows still
            see the steps that this or the two above leave out.
        decode_video: If false, samples hold references in place of frames.
        size: `(height, width)` to resize frames to, or a dict of that by camera.
        keep_aspect: Resize to fit inside `size`, and pad with zeros around the frame.
        transform: Applied to samples after decoding.
        pin_memory: Pin each sample's tensors, if there is a CUDA device.
        batch_device: Move the whole of each sample there. It is also the default of `device`.
        seed: Gives the same samples in every run, with or without `prefetch`. Each `DataLoader`
            worker gets others, and new ones each time it is started.

    Attributes:
        metadata: The dataset's `LeRobotMetadata`; or a list of them, if `root` is a list.
    """

    def __init__(
        self,
        root: PathLike | Sequence[PathLike | Mapping[str, Any]],
        *,
        batch_size: int | None,
        weights: Sequence[float] | None = None,
        slice_len: int | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        tolerance_s: float = 1e-4,
        episodes: Iterable[int] | None = None,
        split: str | None = None,
        tasks: Iterable[str | int] | None = None,
        step_mask: Any = None,
        drop_n_last_frames: int = 0,
        cameras: Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        key_map: Mapping[str, NestedKey] | None = None,
        transitions: bool = False,
        last_step: str = "auto",
        allow_misplaced_rows: bool = False,
        decode_video: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        size: Sequence[int] | Mapping[str, Sequence[int]] | None = None,
        keep_aspect: bool = False,
        num_threads: int | None = None,
        cache_bytes: int = 0,
        cache_dir: PathLike | None = None,
        backend: str = "auto",
        transform: Any = None,
        pin_memory: bool = False,
        batch_device: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        check_options(transitions, last_step)
        options.check_sampling(batch_size, slice_len, weights, kwargs.get("sampler"))
        if seed is not None:
            if kwargs.get("generator") is not None:
                raise UsageError("seed makes its own generator. Pass one or the other.")
            kwargs["generator"] = torch.Generator().manual_seed(whole_number("seed", seed, 0))
        choices: dict[str, Any] = dict(episodes=episodes, split=split, tasks=tasks, key_map=key_map)
        choices |= dict(step_mask=step_mask, drop_n_last_frames=drop_n_last_frames)
        choices |= dict(cameras=cameras, columns=columns, allow_misplaced_rows=allow_misplaced_rows)
        ending = last_step if transitions else None
        selections = [
            Selection(metadata, ending, shared=True, **own)
            for metadata, own in options.datasets_of(root, choices)
        ]
        for selection in selections:
            selection.steps.check_tasks()
        mixture = Mixture(selections, several=not isinstance(root, PathLike))
        options.check_mixture(mixture, transitions, kwargs.get("sampler"))
        windows = options.windows_of(mixture, delta_timestamps or {}, tolerance_s)
        restoring: list[Any] = []
        if decode_video:
            windows, restoring = restore.restorers(
                mixture, windows, cast=dtype is not None, keep_aspect=keep_aspect
            )
        chain: list[Any] = [AddNeighbours(mixture, windows)]
        if decode_video:
            decoding: dict[str, Any] = dict(dtype=dtype, backend=backend, num_threads=num_threads)
            decoding |= dict(device=batch_device if device is None else device)
            decoding |= dict(cache_bytes=cache_bytes, cache_dir=cache_dir and absolute(cache_dir))
            chain += options.decoders(mixture, size, keep_aspect, decoding)
        chain += restoring
        sliced = slice_len is not None or isinstance(kwargs.get("sampler"), SliceSampler)
        forms = column_forms(selections, sliced)
        if forms:
            chain.append(RestoreColumns(forms))
        if slice_len is not None or weights is not None:
            kwargs["sampler"] = options.sampler_of(mixture, slice_len, weights, windows)
        kwargs["collate_fn"] = kwargs.get("collate_fn") or torchrl_private.as_it_is
        super().__init__(
            storage=torchrl_private.DatasetStorage(mixture),
            writer=ImmutableDatasetWriter(),
            batch_size=batch_size,
            transform=Compose(*chain),
            **kwargs,
        )
        if transform is not None:
            self.append_transform(transform)
        if pin_memory or batch_device is not None:
            self.append_transform(Deliver(pin_memory, batch_device))
        self._mixture, self._seeded = mixture, seed is not None
        self._attach()

    def _attach(self) -> None:
        each = [selection.steps.metadata for selection in self._mixture.selections]
        self.metadata: Any = each if self._mixture.several else each[0]
        for selection in self._mixture.selections:
            loaded.remember(selection)
        if self._seeded:
            torchrl_private.prefetch_in_order(self)
        # Each size of frame has a transform of its own, but all of them have one cache.
        caches: dict[Any, FrameCache] = {}
        for reader in self._readers():
            if reader.cache:
                reader.cache = caches.setdefault(reader.cache.settings, reader.cache)
        self._worker_seeds: WorkerSeeds = vars(self).get("_worker_seeds") or WorkerSeeds()

    def _readers(self) -> list[Reader]:
        return [each._reader for each in transforms_of(self) if hasattr(each, "requests")]

    def cache_info(self) -> CacheInfo:
        """The hit rate and the size of the frame cache, over this process and its workers."""
        return next((reader.cache_info() for reader in self._readers()), CacheInfo())

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        generator = torchrl_private.generator_of(self)
        if generator is not None and "_worker_seeds" in vars(self):
            self._worker_seeds.reseed(generator)
        return super().sample(*args, **kwargs)

    def compute_stats(self) -> TensorDict | list[TensorDict]:
        """Statistics of the buffer's episodes, under a batch's keys and in its units.

        `stats[key]` has min, max, mean, std, count, q01, q10, q50, q90 and q99. A column's are
        exact, and a camera's come from up to 512 frames. If `root` is a list, so is the result,
        and a padded dimension has the mean 0 and the std 1.
        """
        if "_mixture" not in vars(self):
            raise UsageError(
                "An earlier lazyclip pickled this buffer. Make it again from its root."
            )
        each = [TensorDict(statistics_of(self._mixture, own)) for own in self._mixture.selections]
        return each if self._mixture.several else each[0]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "_mixture" not in state:
            return state
        if get_spawning_popen():  # A worker gets the objects, and so shares the frame cache.
            return state | {"_format": 2, "metadata": None}
        return pickling.pack(state) | {"_format": _FORMAT, "_worker_seeds": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        refuse_newer("This buffer", state["_format"], _FORMAT)
        super().__setstate__(pickling.unpack(state, self) if state["_format"] == 3 else state)
        if "_mixture" in state:
            self._attach()


LeRobotReplayBuffer.__module__ = "lazyclip"  # So that pickles hold the public name.
