"""Builds lazyclip-core from the same sources as lazyclip, through the links in this folder.

The package goes to `lazyclip_core/lazyclip`, which a .pth file puts late on the path. So the two
distributions share no file: where both are installed the full one is imported, and removing
either leaves the other whole.
"""

import re
import runpy
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

FOLDER = "lazyclip_core"


class BuildWithPathFile(build_py):
    def run(self) -> None:
        super().run()
        self.copy_file(f"{FOLDER}.pth", self.build_lib)


source = Path("lazyclip/__init__.py").read_text()
setup(
    version=re.findall(r'__version__ = "(.*)"', source)[0],
    packages=[f"{FOLDER}.{name}" for name in find_packages(include=["lazyclip", "lazyclip.*"])],
    package_dir={f"{FOLDER}.lazyclip": "lazyclip"},
    package_data={"": ["py.typed", "*.pyi"]},
    include_package_data=False,
    ext_package=FOLDER,
    cmdclass={"build_py": BuildWithPathFile},
    **runpy.run_path("native_build.py")["NATIVE"],
)
