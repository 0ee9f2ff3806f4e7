"""The order of numbered names."""

from __future__ import annotations

import os
import re
from typing import Any

_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]*$")


def natural_key(name: str | os.PathLike[str]) -> tuple[list[Any], str]:
    """Sorts `demo_2` before `demo_10`. Case and a file's extension only break ties."""
    name = os.fspath(name)
    pieces: list[Any] = re.split(r"(\d+)", _EXTENSION.sub("", name).casefold())
    pieces[1::2] = map(int, pieces[1::2])
    return pieces, name
