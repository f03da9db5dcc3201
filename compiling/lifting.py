"""Keeps from mypyc the classes that it would break, and has Python define them at import.

mypyc drops a `Struct`'s options and erases its annotations, refuses most built-in bases, and calls
`__del__` without its defaults. So after the type check each such class statement gives way to a
call of `compiled.define_class` with its text. The class keeps its module, globals and line numbers,
and its methods are interpreted.
"""

from pathlib import Path

from mypy import nodes

from compiling import BuildError

LIFTED_BASES = ("msgspec.Struct", "builtins.BaseException", "builtins.tuple")


def lift_classes(tree: nodes.MypyFile) -> None:
    """Replace the statements of a type-checked module that define such classes."""
    lines = Path(tree.path).read_text(encoding="utf-8").splitlines(keepends=True)
    statements = _call_at_import("begin_module", [], 1)
    for statement in tree.defs:
        if isinstance(statement, nodes.ClassDef) and _is_lifted(statement.info):
            statements += _define_at_import(statement, lines)
            # mypyc takes a class for its own by its module's name, so that has to change.
            statement.info._fullname = f"lifted.{statement.info.fullname}"
        else:
            statements.append(statement)
    tree.defs = statements


def _is_lifted(info: nodes.TypeInfo) -> bool:
    if info.fallback_to_any:
        raise BuildError(
            f"{info.fullname} has a base class of unknown type, which may be a Struct. Add the"
            " base's package to TYPED_PACKAGES in compiling/translation.py, or this module to COLD"
            " in jetray/compiled.py."
        )
    return any(info.has_base(base) for base in LIFTED_BASES) or info.get("__del__") is not None


def _define_at_import(definition: nodes.ClassDef, lines: list[str]) -> list[nodes.Statement]:
    first = min(each.line for each in (definition, *definition.decorators))
    text = "".join(lines[first - 1 : definition.end_line])
    return _call_at_import("define_class", [nodes.IntExpr(first), nodes.StrExpr(text)], first)


def _call_at_import(
    function: str, arguments: list[nodes.Expression], line: int
) -> list[nodes.Statement]:
    """Return statements that call a function of `jetray.compiled` with the module's globals."""
    alias, namespace = f"__{function}", _call("builtins.globals", [], line)
    statements = [
        nodes.ImportFrom("jetray.compiled", 0, [(function, alias)]),
        nodes.ExpressionStmt(_call(alias, [namespace, *arguments], line)),
    ]
    for statement in statements:
        statement.line = line
    return statements


def _call(fullname: str, arguments: list[nodes.Expression], line: int) -> nodes.CallExpr:
    callee = nodes.NameExpr(fullname.rpartition(".")[2])
    callee.kind, callee.node, callee.fullname = nodes.GDEF, nodes.Var(callee.name), fullname
    callee.node._fullname = fullname
    count = len(arguments)
    call = nodes.CallExpr(callee, arguments, [nodes.ARG_POS] * count, [None] * count)
    call.line = callee.line = line
    return call
