"""The recorder's place among a buffer's other transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import Transform
from torchrl.envs.transforms import MultiStepTransform

from lazyclip._observations.batch import IncomingBatch
from lazyclip._observations.episodes import PASS_IDS
from lazyclip._torchrl import torchrl_private
from lazyclip._torchrl.base import BufferTransform, DecodingTransform
from lazyclip._torchrl.entries import next_key
from lazyclip.errors import UsageError

_REMEDY = "Put it after RecordVideoTransform, as buffer.insert_transform(0, recorder) does."


def _needs_pixels(transform: Transform, recorder: Transform) -> bool:
    computes = torchrl_private.computes_on_tensors(transform) or (
        isinstance(transform, BufferTransform) and not isinstance(transform, DecodingTransform)
    )
    recorded = {*recorder.in_keys, *map(next_key, recorder.in_keys)}
    return computes and not recorded.isdisjoint(transform.in_keys or ())


def check(recorder: Transform, containers: Iterable[Any]) -> Callable[[], TensorDictBase | None]:
    """Refuse a place that can't work. Returns a way to see what n-step returns are holding back."""
    n_steps = []
    for container in containers:
        passed, transforms = False, torchrl_private.flattened(container)
        for transform in transforms if len(transforms) > 1 and recorder in transforms else ():
            if transform is recorder:
                passed = True
            elif isinstance(transform, MultiStepTransform):
                n_steps.append(transform)
                if not passed:
                    raise UsageError(
                        "MultiStepTransform would see the rows after their next frames have been "
                        f"recorded, and could not shift them. {_REMEDY}"
                    )
            elif not passed and _needs_pixels(transform, recorder):
                raise UsageError(
                    f"On sampling, {type(transform).__name__} would run before the frames at "
                    f"{transform.in_keys} have been decoded. {_REMEDY}"
                )
    return lambda: torchrl_private.rows_held_back(n_steps[0]) if len(n_steps) == 1 else None


def has_n_step_returns(buffer: Any) -> bool:
    return any(isinstance(one, MultiStepTransform) for one in torchrl_private.transforms_of(buffer))


def check_one_environment(batch: IncomingBatch, awaited: bytes | None) -> bytes | None:
    """Refuse flat steps without ids in which one does not lead to the next.

    n-step returns take each row's next frame from a later row, so afterwards nothing could tell.
    Returns the frame that the next batch must begin with, as `awaited` says for this one.
    """
    seen, following = batch.cameras[0].seen, batch.cameras[0].following
    if batch.flags.trajectories or following is None:
        return None
    for step, ends in enumerate(batch.flags.ends):
        if awaited is not None and seen[step].tobytes() != awaited:
            raise UsageError(
                "These rows have no trajectory ids, and one does not begin where the row before "
                "it ends, as when environments are mixed. MultiStepTransform would take next "
                f"frames from the wrong one, and offsets= would stack them. {PASS_IDS}"
            )
        awaited = None if ends else following[step].tobytes()
    return awaited
