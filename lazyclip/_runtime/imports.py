"""Imports on demand: the public names, and the class that tensordict must know of."""

from __future__ import annotations

import ast
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_TORCHRL_RELEASE = "0.15."  # Of tensordict too. lazyclip uses private names of both.
_VIDEO_PACKAGES = ("av", "PIL", "torch", "tqdm", "xxhash")
_INSTALL = 'pip install "torchrl>=0.15,<0.16" "tensordict>=0.15.7,<0.16"'


def homes_in_stub(stub: Path) -> dict[str, str]:
    """The module that each name in a stub is imported from. A submodule is its own home."""
    homes = {}
    for statement in ast.parse(stub.read_bytes()).body:
        if isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                homes[alias.name] = f"lazyclip.{statement.module or alias.name}"
    return homes


@contextlib.contextmanager
def naming_extras() -> Iterator[None]:
    """Around imports that need more than `lazyclip-core` installs by itself."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _VIDEO_PACKAGES:
            raise
        raise ImportError(
            f"This part of lazyclip needs {error.name}. In the lazyclip clone, run "
            '`pip install "./core[video]"`, or `pip install .` to get TorchRL too.',
            name=error.name,
        ) from None


def public(name: str, home: str) -> Any:
    with naming_extras():
        module = importlib.import_module(home)
    return module if home == f"lazyclip.{name}" else getattr(module, name)


def require(package: str) -> None:
    """Raise an `ImportError` that says what to install, unless tensordict or TorchRL fits."""
    from importlib import metadata

    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        if importlib.util.find_spec(package) is not None:
            return  # A checkout on the path has no version to go by.
        version = None
    if version is None or not version.startswith(_TORCHRL_RELEASE):
        found = "it is not installed" if version is None else f"{version} is installed"
        raise ImportError(
            f"This part of lazyclip needs {package} 0.15, but {found}. Run: {_INSTALL}",
            name=package,
        )


def is_reference(value: object) -> bool:
    """Whether it is a `VideoClipRef`. There can be none before that class has been imported."""
    module = sys.modules.get("lazyclip.ref")
    return module is not None and isinstance(value, module.VideoClipRef)


def _import_references() -> None:
    # A program may have an older tensordict, for its own use.
    with contextlib.suppress(ImportError):
        importlib.import_module("lazyclip.ref")


class _AfterTensordict:
    """An import finder that leaves the finding to the others, and acts once tensordict has run."""

    def __init__(self) -> None:
        self._finding = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "tensordict" or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A frozen program has one loader for all modules.
                    _import_references()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_references_with_tensordict() -> None:
    """`load_memmap` and `torch.load(weights_only=True)` build only classes that exist already."""
    if "tensordict" in sys.modules:
        _import_references()
    else:
        sys.meta_path.insert(0, _AfterTensordict())
