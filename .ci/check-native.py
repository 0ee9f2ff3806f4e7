"""Fails unless the installed lazyclip has all its C extensions, whose build is optional."""

import importlib

for name in ("lazyclip._decode._loop",):
    importlib.import_module(name)
