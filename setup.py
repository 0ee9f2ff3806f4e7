"""Builds the C extensions. The rest of the packaging is in pyproject.toml."""

import sys

from setuptools import Extension, setup

# The stable ABI has Py_buffer from 3.11 on. For 3.10, the build is for that version alone.
STABLE_ABI = sys.version_info >= (3, 11)


def extension(name: str, source: str) -> Extension:
    return Extension(
        name,
        [source],
        depends=["lazyclip/_frames/packets.h"],
        extra_compile_args=["-O3"],
        py_limited_api=STABLE_ABI,
        optional=True,  # With no compiler, Python does the same work in its place.
    )


NATIVE = {
    "ext_modules": [
        extension("lazyclip._decode._loop", "lazyclip/_decode/loop.c"),
        extension("lazyclip._frames._heap", "lazyclip/_frames/heap.c"),
    ],
    "options": {"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
}

if __name__ == "__main__":
    setup(**NATIVE)
