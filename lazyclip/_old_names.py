"""Opens stored pickles that name a class where an earlier release had it. It has no other use."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Below `lazyclip`: each old module, and where its classes are now. No module means a public name.
OLD_NAMES = {
    "transforms.augment": {"AugmentClipTransform": ":AugmentClipTransform"},
    "transforms.decode": {"DecodeVideoTransform": ":DecodeVideoTransform"},
    "recording.transform": {"RecordVideoTransform": ":RecordVideoTransform"},
    "datasets.metadata": {"LeRobotMetadata": ":LeRobotMetadata"},
    "datasets.writing.writer": {"DatasetReport": ":DatasetReport"},
    "datasets.drop_in": {"LeRobotDataset": ":LeRobotDataset"},
    "datasets.drop_in.reader": {"DatasetReader": "_lerobot.drop_in.reader:DatasetReader"},
    "datasets.lerobot": {
        "LeRobotReplayBuffer": ":LeRobotReplayBuffer",
        "_Neighbours": "_torchrl.lerobot.format_1:_Neighbours",
        "_TaskText": "_torchrl.lerobot.format_1:_TaskText",
    },
    "datasets.lerobot.mixture": {"Mixture": "_lerobot.mixture:Mixture"},
    "datasets.lerobot.selection": {"Selection": "_lerobot.selection:Selection"},
    "datasets.lerobot.steps": {"Steps": "_lerobot.dataset:Dataset"},
    "datasets.lerobot.samples": {
        "AddNeighbours": "_torchrl.lerobot.samples:AddNeighbours",
        "DecodeOntoZeros": "_torchrl.lerobot.samples:DecodeOntoZeros",
        "Deliver": "_torchrl.lerobot.samples:Deliver",
    },
    "datasets.lerobot.torchrl_private": {
        "DatasetStorage": "_torchrl.lerobot.torchrl_private:DatasetStorage",
        "RunSampler": "_torchrl.lerobot.torchrl_private:RunSampler",
        "WeightedSampler": "_torchrl.lerobot.torchrl_private:WeightedSampler",
        "as_it_is": "_torchrl.lerobot.torchrl_private:as_it_is",
    },
}


class _OldModules:
    """An import finder and loader. Each name is resolved only when a pickle asks for it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("lazyclip."):
            return None
        if not any(f"lazyclip.{old}.".startswith(f"{name}.") for old in OLD_NAMES):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = OLD_NAMES.get(module.__name__.removeprefix("lazyclip."), {})

        def resolve(name: str) -> Any:
            if name not in homes:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            home, _, new_name = homes[name].partition(":")
            return getattr(importlib.import_module(f"lazyclip.{home}".rstrip(".")), new_name)

        vars(module)["__getattr__"] = resolve


def install() -> None:
    # First, as an upgraded checkout may still have the old folders, with only bytecode in them.
    sys.meta_path.insert(0, _OldModules())
