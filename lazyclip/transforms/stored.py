"""The version check on the state that transforms and buffers save."""

from __future__ import annotations

from typing import Any

from lazyclip.errors import UsageError


def refuse_newer(what: str, state: dict[str, Any], newest: int) -> None:
    if state["_format"] > newest:
        raise UsageError(f"This {what} was saved by a newer lazyclip. Upgrade lazyclip.")
