"""Fails a test that patches something which compiled code would go on using unpatched."""

import ast
import pkgutil
import sys
from contextlib import contextmanager
from functools import cache
from inspect import isclass, ismodule
from pathlib import Path
from unittest import mock

import msgspec
import pytest

from jetray import compiled

ROOT = Path(compiled.__file__).parent.parent


@cache
def _is_final(module, name):
    """Whether a module of jetray declares a name `Final`, or imports it from one that does."""
    for node in ast.parse((ROOT / compiled.source_of(module)).read_text()).body:
        match node:
            case ast.AnnAssign(ast.Name(target), annotation) if target == name:
                return ast.unparse(annotation).startswith("Final")
            case ast.ImportFrom(home, aliases) if (ROOT / compiled.source_of(home)).exists():
                for alias in aliases:
                    if (alias.asname or alias.name) == name:
                        return _is_final(home, alias.name)
    return False


def is_ignored(owner, name):
    """Compiled code calls functions and methods directly, and holds each `Final` as a constant."""
    if isclass(owner):
        module = sys.modules[owner.__module__]
        ours = module.__name__.startswith("jetray.") and compiled.is_compiled(module)
        return ours and not issubclass(owner, msgspec.Struct | BaseException)
    if not ismodule(owner) or not owner.__name__.startswith("jetray."):
        return False
    value = getattr(owner, name, None)
    home = getattr(value, "__module__", None) or ""
    direct = compiled.is_compiled(owner) and callable(value) and compiled.is_hot(home)
    return direct or (not hasattr(owner, "__path__") and _is_final(owner.__name__, name))


def _refuse_if_ignored(owner, name):
    if is_ignored(owner, name):
        pytest.fail(
            f"compiled code would ignore the patch of {owner.__name__}.{name}:"
            " mark the test with @pytest.mark.interpreted"
        )


@contextmanager
def refusing_ignored_patches():
    """Watch `monkeypatch.setattr` and `mock.patch`."""
    set_attribute, enter = pytest.MonkeyPatch.setattr, mock._patch.__enter__

    def checked_setattr(patcher, target, name, *rest, **options):
        if isinstance(target, str):
            path, _, attribute = target.rpartition(".")
            _refuse_if_ignored(pkgutil.resolve_name(path), attribute)
        else:
            _refuse_if_ignored(target, name)
        set_attribute(patcher, target, name, *rest, **options)

    def checked_enter(patcher):
        _refuse_if_ignored(patcher.getter(), patcher.attribute)
        return enter(patcher)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mock._patch, "__enter__", checked_enter)
        patch.setattr(pytest.MonkeyPatch, "setattr", checked_setattr)
        yield
