"""Video in place of pixels in replay buffers.

Each public name is imported when it is first used. `__init__.pyi` lists them.
"""

from pathlib import Path as _Path

from lazyclip import _old_names
from lazyclip._runtime import imports as _imports

__version__ = "0.1.0"

_HOMES = _imports.homes_in_stub(_Path(__file__).with_suffix(".pyi"))
# `import *` should not need LeRobot or SB3.
__all__ = sorted(_HOMES.keys() - {"LeRobotDataset", "distributed", "sb3"})


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'lazyclip' has no attribute {name!r}")
    globals()[name] = _imports.public(name, _HOMES[name])
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_old_names.install()
_imports.register_references_with_tensordict()
