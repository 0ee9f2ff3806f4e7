"""Imports point one way, and a process's state has one home."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest

import lazyclip

PACKAGE = Path(lazyclip.__file__).parent

# Each part may import itself and the parts on earlier lines.
LAYERS = [
    {"errors"},
    {"_runtime"},
    {"_frames"},
    {"_io"},
    {"_codec"},
    {"_index"},
    {"_sources"},
    {"_decode"},
    {"_reference"},
    {"_observations"},
    {"frame_array"},
    {"sb3"},
    {"_pruning"},
    {"_record"},
    {"_lerobot"},
    {"lerobot"},
    {"_writing"},
    {"_importers"},
    {"sampling"},
    {"ref"},
    {"distributed"},
    {"_torchrl"},
    {"cli"},
    {"_old_names"},
    {"__init__", "__main__"},
]
# The parts that may import tensordict or TorchRL at the top of a file, and inside functions.
ADAPTER = {"ref", "_torchrl"}
ON_DEMAND = {"cli", "distributed"}
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def part_of(module):
    return [*module.split("."), "__init__"][1]


TREES = {name_of(path): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def imports(module, walk=ast.walk):
    """The modules that it imports, by default inside functions too."""
    for node in walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in TREES else node.module


def test_every_part_has_a_layer():
    assert set(map(part_of, TREES)) == set(LEVEL)


@pytest.mark.parametrize("part", sorted(LEVEL))
def test_imports_point_to_lower_layers(part):
    for module in [module for module in TREES if part_of(module) == part]:
        for name in imports(module):
            if name in TREES and name != "lazyclip":  # The package itself imports on demand.
                other = part_of(name)
                assert other == part or LEVEL[other] < LEVEL[part], f"{module} imports {name}"


@pytest.mark.parametrize("part", sorted(LEVEL.keys() - ADAPTER))
def test_only_the_adapter_imports_tensordict_or_torchrl(part):
    walk = ast.iter_child_nodes if part in ON_DEMAND else ast.walk
    banned = "torchrl", "tensordict", "lazyclip.ref", "lazyclip._torchrl"
    for module in [module for module in TREES if part_of(module) == part]:
        for name in imports(module, walk):
            assert not name.startswith(banned), f"{module} imports {name}"


def test_only_its_backend_imports_torchcodec():
    users = set()
    for path in PACKAGE.rglob("*.py"):
        if re.search(r'(?m)(^ *import |^ *from |import_module\(")torchcodec', path.read_text()):
            users.add(name_of(path))
    assert users == {"lazyclip._codec.torchcodec"}


def test_no_two_classes_share_a_name():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    # The drop-in and `lazyclip.lerobot` each stand in for LeRobot's class of that name.
    assert [name for name, count in names.items() if count > 1] == ["LeRobotDataset"]


def test_examples_import_only_what_is_documented():
    for path in (PACKAGE.parent / "examples").glob("*.py"):
        named = set(re.findall(r"(?:from|import) (lazyclip[\w.]*)", path.read_text()))
        assert not any("._" in name or name == "lazyclip.ref" for name in named), path


def test_no_modules_import_each_other_in_a_cycle():
    graph = {module: set(imports(module)) & set(TREES) for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_only_the_runtime_has_globals_and_fork_hooks():
    users = {
        module
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Global) or getattr(node, "attr", "") == "register_at_fork"
    }
    assert users == {"lazyclip._runtime.process"}
