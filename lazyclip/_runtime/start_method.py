"""Importing TorchRL makes `spawn` the start method of processes, unless one was chosen before.

A script that was written for LeRobot does not expect that, so the drop-in takes it back.
"""

from __future__ import annotations

import copy
import importlib
import multiprocessing
import multiprocessing.context


def _import_torchrl() -> object:
    """Returns the default context, if it is the import's doing."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    importlib.import_module("torchrl")
    if chosen == multiprocessing.get_start_method(allow_none=True):
        return None
    # A copy, so that it can be told from a `spawn` that the program asks for later.
    imposed = copy.copy(multiprocessing.get_context())
    vars(multiprocessing.context)["_default_context"]._actual_context = imposed
    return imposed


_IMPOSED = _import_torchrl()


def restore() -> None:
    if multiprocessing.get_start_method(True) and multiprocessing.get_context() is _IMPOSED:
        multiprocessing.set_start_method(None, force=True)
