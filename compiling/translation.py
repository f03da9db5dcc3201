"""Translates the hot modules to C with mypyc. Run alone, it checks that they can be compiled."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from mypy.build import BuildResult
from mypy.errors import CompileError
from mypyc.annotate import generate_annotated_html
from mypyc.build import construct_groups, get_mypy_config, include_dir
from mypyc.codegen import emitmodule
from mypyc.common import RUNTIME_C_FILES
from mypyc.errors import Errors
from mypyc.ir.func_ir import all_values
from mypyc.ir.module_ir import ModuleIRs
from mypyc.ir.ops import Register
from mypyc.ir.rtypes import is_float_rprimitive
from mypyc.options import CompilerOptions

from compiling import BuildError, compiled
from compiling.lifting import lift_classes

# The only other packages whose types mypyc sees, so that every environment gives the same C. Each
# is among the build's requirements in pyproject.toml.
TYPED_PACKAGES = ("msgspec", "pyroaring", "sortedcontainers-stubs", "xxhash")

RUNTIME = Path(include_dir())
_EAGER_GENERATOR = "Treating generator comprehension as list"
# The three statements with which mypyc reads a global, up to the name of the function.
_GLOBAL_LOOKUP = re.compile(
    r"((\w+) = CPyStatic_\w+_globals;\s+(\w+) = CPyStatics\[\d+\];.*\s+\w+ = )"
    r"CPyDict_GetItem(?=\(\2, \3\))"
)
_GROUP = compiled.LIBRARY_ALIAS.removesuffix("__mypyc")


def translate(directory: Path, report: Path | None = None) -> tuple[list[Path], list[Path]]:
    """Write the C into a directory. Return the modules' files, and the others that they need.

    `report` names an HTML file, which then shows the lines that use slow, generic operations.
    """
    settings = CompilerOptions(multi_file=True, group_name=_GROUP, target_dir=str(directory))
    result, groups = _check_types(directory, settings)
    for module in compiled.hot_modules():
        lift_classes(result.files[module])
    errors = Errors(result.manager.options)
    modules, texts, mapper = emitmodule.compile_modules_to_c(result, settings, errors, groups)
    # mypyc only warns of some code that it changes, such as a class attribute that it drops.
    problems = [each for each in errors.new_messages() if _EAGER_GENERATOR not in each]
    if problems := problems + _rounded_times(modules):
        raise BuildError("\n".join(problems))
    if report:
        generate_annotated_html(str(report), result, modules, mapper)
    (files,) = texts
    for name, text in files:
        cached = _GLOBAL_LOOKUP.sub(r"\1READ_GLOBAL", text)  # see inline_caches.h
        (directory / name).write_text(cached, encoding="utf-8")
    runtime = RUNTIME_C_FILES + sorted(
        each.path for each in emitmodule.collect_source_dependencies(modules)
    )
    generated = sorted(directory / name for name, _ in files if name.endswith(".c"))
    common = directory / f"__native_{_GROUP}.c"
    generated.remove(common)
    return generated, [common, *(RUNTIME / name for name in runtime)]


def _rounded_times(modules: ModuleIRs) -> list[str]:
    """Find nanoseconds that are typed `float`. Python keeps an int there exact, and C would not."""
    typed = []
    for module in modules.values():
        for cls in module.classes:
            typed += [(f"{cls.fullname}.{name}", kind) for name, kind in cls.attributes.items()]
        for function in module.functions:
            typed.append((function.fullname, function.ret_type))
            for value in all_values(function.arg_regs, function.blocks):
                if isinstance(value, Register):
                    typed.append((f"{function.fullname}: {value.name}", value.type))
    return [
        f"{name} is a float, which would round its nanoseconds; make it an int"
        for name, kind in typed
        if name.endswith("_ns") and is_float_rprimitive(kind)
    ]


def _check_types(
    directory: Path, settings: CompilerOptions
) -> tuple[BuildResult, emitmodule.Groups]:
    paths = [str(compiled.source_of(module)) for module in compiled.hot_modules()]
    flags = ["--config-file=", "--no-site-packages", "--ignore-missing-imports"]
    flags += [f"--cache-dir={directory / 'mypy'}"]
    sources, _, options = get_mypy_config(flags + paths, None, settings, None)
    options.mypy_path = [str(_link_typed_packages(directory / "typed"))]
    options.ignore_errors = True
    for source in sources:
        options.per_module_options[source.module]["ignore_errors"] = False
    groups = construct_groups(sources, False, True, _GROUP)
    try:
        return emitmodule.parse_and_typecheck(sources, options, settings, groups), groups
    except CompileError as error:
        raise BuildError("\n".join(error.messages)) from None


def _link_typed_packages(directory: Path) -> Path:
    directory.mkdir()
    for name in TYPED_PACKAGES:
        location = next((path for each in sys.path if (path := Path(each, name)).is_dir()), None)
        if location is None:
            raise BuildError(f"the build needs the types of {name}, which is not installed")
        (directory / name.removesuffix("-stubs")).symlink_to(location)
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m compiling.translation", description=__doc__)
    parser.add_argument("--report", type=Path, help="write an HTML report of the slow lines here")
    report = parser.parse_args().report
    with tempfile.TemporaryDirectory() as directory:
        try:
            translate(Path(directory), report)
        except BuildError as error:
            sys.exit(str(error))
    print(f"mypyc can compile all {len(compiled.hot_modules())} hot modules")


if __name__ == "__main__":
    main()
