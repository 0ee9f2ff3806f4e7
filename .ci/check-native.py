"""Fails unless the installed lazyclip has all its C extensions, whose build is optional."""

import importlib

for name in "lazyclip._decode._loop", "lazyclip._frames._heap":
    importlib.import_module(name)
