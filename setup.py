"""Compiles the modules that `jetray/compiled.py` lists. With no C compiler they run as they are."""

import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).parent))

from compiling.command import EXTENSIONS, BuildUnderDigest

setup(
    ext_modules=EXTENSIONS,
    cmdclass={"build_ext": BuildUnderDigest},
    package_data={"": ["*.pxd", "py.typed", "page/*"]},
)
