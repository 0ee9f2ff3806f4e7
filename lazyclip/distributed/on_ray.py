"""Decoding and indexing on Ray, which does all the placing, restarting and retrying."""

from __future__ import annotations

import math
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lazyclip._io import paths
from lazyclip._io.progress import progress
from lazyclip._reference import build as _build
from lazyclip._runtime import cache_folder
from lazyclip._runtime.arguments import whole_number
from lazyclip._runtime.settings import cache_root
from lazyclip._runtime.threads import using_cores
from lazyclip.errors import BackendError, UsageError

if TYPE_CHECKING:
    from tensordict import NestedKey, TensorDict, TensorDictBase

# Enough for a batch that lands on one dying node after another, and finite for one that kills.
_RETRIES = 5
_FILES_PER_TASK = 64
_LARGE_BYTES = 64 << 10
_NUMPY_DTYPES = (torch.uint8, torch.uint16, torch.float16, torch.float32, torch.float64)


def _ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise BackendError(
            'This needs Ray. Run `pip install ".[ray]"` in the lazyclip clone.'
        ) from error
    if not ray.is_initialized():
        raise UsageError("Ray is not running in this process. Call ray.init() first.")
    return ray


def _settings() -> dict[str, str]:
    """This process's moves, limits and cache folder. Credentials are each node's own."""
    found = {name: value for name, value in os.environ.items() if name.startswith("LAZYCLIP_")}
    if found.get("LAZYCLIP_CACHE"):
        found["LAZYCLIP_CACHE"] = str(cache_root().absolute())
    return found


@contextmanager
def _acting_for(settings: dict[str, str], cores: float) -> Iterator[None]:
    """Take on the caller's settings, and only the cores that Ray has set aside."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        with using_cores(max(1, math.ceil(cores))):
            yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


class _DecoderActor:
    def __init__(self, transform: Callable[[Any], Any], settings: dict[str, str], cores: float):
        self._transform, self._settings, self._cores = transform, settings, cores

    def decode(self, batch: TensorDictBase) -> tuple[Any, dict[NestedKey, np.ndarray]]:
        """Large tensors go as arrays, which Ray puts in shared memory without pickling them."""
        from tensordict import TensorDict

        with _acting_for(self._settings, self._cores):
            batch = self._transform(batch)
        if not isinstance(batch, TensorDict):
            return batch, {}
        arrays = {key: value.numpy() for key, value in _large_tensors(batch)}
        return batch.exclude(*arrays), arrays


def _large_tensors(batch: TensorDict, *parents: str) -> Iterator[tuple[NestedKey, torch.Tensor]]:
    for name, value in batch.items():
        if type(value) is type(batch):
            yield from _large_tensors(value, *parents, name)
        elif type(value) is torch.Tensor and value.is_cpu and value.dtype in _NUMPY_DTYPES:
            plain = not value.is_nested and not value.requires_grad
            if plain and value.nbytes >= _LARGE_BYTES:
                yield (*parents, name), value


class RayDecoderPool:
    """Ray actors that decode batches of references for one learner.

    An actor that dies is restarted, and its batches are decoded again.

    Args:
        transform: What each actor applies to a batch: a `DecodeVideoTransform`, a
            `RecordVideoTransform`, or any picklable callable.
        num_actors: How many batches are decoded at once.
        prefetch: The most batches that are drawn and not yet handed to the learner. By default,
            two per actor.
        actor_options: For Ray's `options()`. `num_cpus`, by default 1, is also the number of
            threads that each actor decodes with, unless the transform says otherwise.

    Attributes:
        actors: Their Ray handles.
    """

    def __init__(
        self,
        transform: Callable[[Any], Any],
        *,
        num_actors: int = 2,
        prefetch: int | None = None,
        actor_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(transform):
            raise UsageError(f"transform must be callable, got {type(transform).__name__}.")
        count = whole_number("num_actors", num_actors)
        self._prefetch = 2 * count if prefetch is None else whole_number("prefetch", prefetch)
        options = {"num_cpus": 1, "max_restarts": -1, "max_task_retries": _RETRIES}
        options |= actor_options or {}
        actor = _ray().remote(_DecoderActor).options(**options)
        arguments = (transform, _settings(), options["num_cpus"])
        self.actors = [actor.remote(*arguments) for _ in range(count)]

    def map(self, batches: Iterable[TensorDictBase]) -> Iterator[TensorDictBase]:
        """Yield each of `batches` decoded, in order. An error is raised in its batch's turn."""
        ray, source = _ray(), iter(batches)
        pending: deque[tuple[Any, Any]] = deque()
        failure: Exception | None = None

        def top_up() -> None:
            nonlocal failure
            if not self.actors:
                raise UsageError("This RayDecoderPool is closed. Make a new one.")
            while failure is None and len(pending) < self._prefetch:
                try:
                    batch = next(source)
                except Exception as error:
                    failure = error
                    return
                busy = [actor for actor, _ in pending]
                actor = min(self.actors, key=lambda one: sum(one is other for other in busy))
                # A slice would be pickled with all of the storage that it views.
                pending.append((actor, actor.decode.remote(batch.clone())))

        top_up()
        while pending:
            batch, arrays = ray.get(pending.popleft()[1])
            top_up()
            for key, array in arrays.items():
                batch.set(key, torch.from_numpy(array.copy()))  # Ray's memory is read-only.
            del arrays
            yield batch
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure

    def close(self) -> None:
        """End the actors."""
        import ray

        actors, self.actors = self.actors, []
        for actor in actors if ray.is_initialized() else ():
            ray.kill(actor)

    def __enter__(self) -> RayDecoderPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _index(
    names: list[str], stream: int | None, settings: dict[str, str], cores: float, witness: str
) -> list[int | None]:
    with _acting_for(settings, cores):
        if cache_folder.load(witness) is None or not cache_folder.store(witness, b""):
            raise UsageError(
                f"A Ray worker can't read and write {cache_root()}, so its work would be "
                "lost. Point LAZYCLIP_CACHE at a folder that every node mounts."
            )
        return [length for _, length in _build.find(names, stream, scan=True)]


def index_on_ray(
    sources: Sequence[paths.PathLike],
    *,
    stream: int | None = None,
    task_options: Mapping[str, Any] | None = None,
) -> list[int]:
    """Index videos across the cluster, and return the count of frames in each.

    The indexes go to this process's cache folder, which every node must share.

    Args:
        sources: Paths or URLs that every node can read.
        stream: As in `VideoClipRef`.
        task_options: For Ray's `options()`.
    """
    ray = _ray()
    given = [sources] if isinstance(sources, paths.PathLike) else list(sources)
    # A signed URL is of no use to a worker without its signature.
    names = [s if isinstance(s, str) and paths.is_url(s) else paths.absolute(s) for s in given]
    options = {"num_cpus": 1, **(task_options or {})}
    task = ray.remote(_index).options(**options)
    cores = max(1, int(ray.cluster_resources().get("CPU", 1)))
    step = max(1, min(_FILES_PER_TASK, len(names) // (2 * cores)))
    folder, witness = cache_root().absolute(), f".{uuid.uuid4().hex}.tmp"
    if not cache_folder.store(witness, b""):
        raise UsageError(f"{folder} is not writable. Point LAZYCLIP_CACHE at a shared folder.")
    settings = _settings() | {"LAZYCLIP_CACHE": str(folder)}
    futures = [
        task.remote(names[at : at + step], stream, settings, options["num_cpus"], witness)
        for at in range(0, len(names), step)
    ]
    lengths: list[int] = []
    try:
        with progress("Indexing", len(names), "file") as advance:
            for future in futures:
                found = ray.get(future)
                lengths += found
                advance(len(found))
    except BaseException:
        for future in futures:
            ray.cancel(future)
        raise
    finally:
        (folder / witness).unlink(missing_ok=True)
    return lengths
