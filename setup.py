"""Compiles the modules that `jetray/compiled.py` lists. With no C compiler they run as they are."""

import runpy
import sys
from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).parent

# By path, since the package's other modules may not load on a Python that this refuses.
if problem := runpy.run_path(str(ROOT / "compiling" / "supported_python.py"))["problem"]():
    sys.exit(f"Error: {problem}")

sys.path.insert(0, str(ROOT))

from compiling.command import EXTENSIONS, BuildUnderDigest  # noqa: E402

setup(
    ext_modules=EXTENSIONS,
    cmdclass={"build_ext": BuildUnderDigest},
    package_data={"": ["*.pxd", "py.typed", "page/*"]},
)
