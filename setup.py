"""Compiles the modules that `jetray/compiled.py` lists. With no C compiler they run as they are."""

import runpy
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

compiled = runpy.run_path(str(Path(__file__).parent / "jetray" / "compiled.py"))


class BuildUnderDigest(build_ext):
    """Names each build after a digest of its source, and deletes the older builds."""

    def run(self):
        for module in compiled["MODULES"]:
            build = compiled["build_of"](module)
            for root in (Path(), Path(self.build_lib)):
                for old in (root / build.parent).glob(
                    f"{build.name.split('.')[0]}.*{build.suffix}"
                ):
                    if old.suffixes[0] != build.suffixes[0]:
                        old.unlink()
        super().run()

    def get_ext_filename(self, fullname):
        # setuptools asks by the whole name or by its last part, for a path of the same form.
        *package, _ = fullname.split(".")
        (module,) = (each for each in compiled["MODULES"] if f".{each}".endswith(f".{fullname}"))
        return str(Path(*package, compiled["build_of"](module).name))


extensions = cythonize(
    [
        Extension(module, [str(compiled["sources"](module)[0])], extra_compile_args=["-O3", "-g0"])
        for module in compiled["MODULES"]
    ],
    build_dir="build",
    language_level=3,
    force=True,
)
for extension in extensions:
    extension.optional = True

setup(
    ext_modules=extensions,
    cmdclass={"build_ext": BuildUnderDigest},
    package_data={"": ["*.pxd", "py.typed", "page/*"]},
)
