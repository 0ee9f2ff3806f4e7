"""Builds the native loop. The rest of the packaging is in pyproject.toml."""

from setuptools import Extension, setup

loop = Extension(
    "lazyclip._decode._loop",
    ["lazyclip/_decode/loop.c"],
    extra_compile_args=["-O3"],
    py_limited_api=True,
    optional=True,  # With no compiler, the PyAV loop runs in its place.
)
setup(ext_modules=[loop], options={"bdist_wheel": {"py_limited_api": "cp311"}})
