"""Builds the native loop. The rest of the packaging is in pyproject.toml."""

import sys

from setuptools import Extension, setup

# The stable ABI has Py_buffer from 3.11 on. For 3.10, the build is for that version alone.
STABLE_ABI = sys.version_info >= (3, 11)

loop = Extension(
    "lazyclip._decode._loop",
    ["lazyclip/_decode/loop.c"],
    extra_compile_args=["-O3"],
    py_limited_api=STABLE_ABI,
    optional=True,  # With no compiler, the PyAV loop runs in its place.
)
NATIVE = {
    "ext_modules": [loop],
    "options": {"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
}

if __name__ == "__main__":
    setup(**NATIVE)
