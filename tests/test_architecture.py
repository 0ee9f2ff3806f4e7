"""Imports point one way, and a process's state has one home."""

import ast
import graphlib
from pathlib import Path

import pytest

import lazyclip

PACKAGE = Path(lazyclip.__file__).parent

# Each part may import itself and the parts on earlier lines.
LAYERS = [
    {"errors"},
    {"_runtime"},
    {"_io"},
    {"_codec"},
    {"_index"},
    {"_sources"},
    {"_decode"},
    {"_reference"},
    {"_pruning"},
    {"ref"},
    {"transforms"},
    {"datasets", "recording", "sampling"},
    {"distributed", "cli"},
    {"loading"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def part_of(module):
    return [*module.split("."), "__init__"][1]


TREES = {name_of(path): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def imports(module):
    """The modules that it imports, inside functions too."""
    for node in ast.walk(TREES[module]):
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
            if name in TREES:
                other = part_of(name)
                assert other == part or LEVEL[other] < LEVEL[part], f"{module} imports {name}"
            elif LEVEL["_io"] <= LEVEL[part] <= LEVEL["_decode"]:
                assert not name.startswith(("torchrl", "tensordict")), f"{module} imports {name}"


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
