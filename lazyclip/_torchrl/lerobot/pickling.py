"""A buffer's pickle, format 3: TorchRL's state, with arguments in place of lazyclip's objects.

So the classes inside a buffer can change without breaking stored pickles.
"""

from __future__ import annotations

from typing import Any

from torchrl.data import ImmutableDatasetWriter
from torchrl.envs.transforms import Compose

from lazyclip._lerobot.mixture import Mixture
from lazyclip._lerobot.selection import Selection
from lazyclip._torchrl.lerobot.columns import RestoreColumns
from lazyclip._torchrl.lerobot.restore import RestoreFrames
from lazyclip._torchrl.lerobot.samples import AddNeighbours, DecodeOntoZeros, Deliver
from lazyclip._torchrl.lerobot.torchrl_private import (
    DatasetStorage,
    RunSampler,
    WeightedSampler,
    as_it_is,
)

# Pickles hold these names.
_CLASSES: dict[str, Any] = {
    "neighbours": AddNeighbours,
    "padded decoder": DecodeOntoZeros,
    "restorer": RestoreFrames,
    "column restorer": RestoreColumns,
    "delivery": Deliver,
    "weighted sampler": WeightedSampler,
    "slice sampler": RunSampler,
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


def _described(piece: Any) -> Any:
    """One of ours as its name and arguments. The user's own samplers and transforms stay."""
    return (_NAMES[type(piece)], piece.arguments()) if type(piece) in _NAMES else piece


def _built(described: Any, mixture: Mixture) -> Any:
    if not isinstance(described, tuple):
        return described
    name, arguments = described
    if name in ("neighbours", "restorer"):
        return _CLASSES[name](mixture, **arguments)
    return _CLASSES[name](**arguments)


def pack(state: dict[str, Any]) -> dict[str, Any]:
    mixture, collate = state["_mixture"], state["_collate_fn"]
    transforms = list(map(_described, state["_transform"].transforms))
    return state | {
        "_mixture": ([each.__getstate__() for each in mixture.selections], mixture.several),
        "_storage": state["_storage"]._whole,  # The user may have edited them.
        "_writer": None,
        "_sampler": _described(state["_sampler"]),
        # A transform's pickle would include the Compose that it is in. A clone is in none.
        "_transform": [each if isinstance(each, tuple) else each.clone() for each in transforms],
        "_collate_fn": None if collate is as_it_is else collate,
        "metadata": None,
    }


def unpack(state: dict[str, Any], buffer: Any) -> dict[str, Any]:
    selections, several = state["_mixture"]
    mixture = Mixture(list(map(Selection.from_state, selections)), several)
    storage, writer = DatasetStorage(mixture, state["_storage"]), ImmutableDatasetWriter()
    storage.attach(buffer)
    writer.register_storage(storage)
    return state | {
        "_mixture": mixture,
        "_storage": storage,
        "_writer": writer,
        "_sampler": _built(state["_sampler"], mixture),
        "_transform": Compose(*(_built(each, mixture) for each in state["_transform"])),
        "_collate_fn": state["_collate_fn"] or as_it_is,
    }
