"""Fails a test that patches something which compiled code would go on using unpatched."""

import pkgutil
import re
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
def _final_names():
    texts = ((ROOT / path).read_text() for path in compiled.sources(compiled.LIBRARY))
    return {name for text in texts for name in re.findall(r"^(\w+): Final\b", text, re.MULTILINE)}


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
    return direct or name in _final_names()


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
