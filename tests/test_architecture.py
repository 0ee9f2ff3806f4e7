"""Imports point one way."""

import ast
from pathlib import Path

import pytest

import lazyclip

PACKAGE = Path(lazyclip.__file__).parent

# Each part may import itself and the parts on earlier lines.
LAYERS = [
    {"errors"},
    {"video"},
    {"_rows", "_sheet"},
    {"_build", "_display"},
    {"ref"},
    {"transforms"},
    {"datasets", "recording", "sampling"},
    {"distributed", "cli"},
    {"__init__", "__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(LEVEL))
def test_imports_point_toward_video(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for name in imported(path):
            top, _, rest = name.partition(".")
            other = rest.partition(".")[0]
            if top == "lazyclip":
                assert other == part or LEVEL[other] < LEVEL[part], f"{path} imports {name}"
            if part == "video":
                assert top not in ("torchrl", "tensordict"), f"{path} imports {name}"


def test_every_part_has_a_layer():
    assert {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    } == set(LEVEL)
