"""Reads JSON as Go's `encoding/json` does, since clients are written against a Go server.

- A key matches a field in any letter case.
- A repeated key replaces a value, and adds to an object.
- `null` leaves a field unset, and is the zero value in a list or a map.
- The number 0 leaves a field at its default, since a Go struct cannot tell 0 from unset.
- Text that is not Unicode becomes U+FFFD.

The result has each field's declared name. Whoever checks a request and whoever acts on it must both
read it here, or they could see different requests.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NoReturn

from msgspec import Meta, inspect

MAX_DEPTH = 64  # fixed, so that all who read one request agree on whether it is valid

_SURROGATE = re.compile("[\ud800-\udfff]")
_ANY = inspect.AnyType()
_RESPELL = "respell"
_ZEROS: dict[type, object] = {inspect.StrType: "", inspect.IntType: 0, inspect.StructType: {}}
_NULLABLE = (inspect.UnionType, inspect.CollectionType, inspect.DictType)


class _Members(list[tuple[str, Any]]):
    """An object's members in order, with any repeated keys."""


def respelled(respell: Callable[[Any], object]) -> Meta:
    """Annotate a field that has other spellings. `respell` turns any value into the usual one."""
    return Meta(extra={_RESPELL: respell})


def loads(data: bytes, kind: Any) -> Any:
    """Parse JSON into the plain values that `msgspec.convert` takes for `kind`.

    It raises `ValueError` for bad JSON. A value of the wrong type is left for `convert` to refuse.
    """
    try:
        return canonical(_parse(data.decode(errors="replace")), kind)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def canonical(value: Any, kind: Any) -> Any:
    """Apply Go's rules, as `loads` does, to JSON that is already parsed."""
    return _read(value, _type_info(kind), None, 1)


def _read(value: Any, kind: inspect.Type, earlier: Any, depth: int) -> Any:
    """Normalise one value of type `kind`. `earlier` is the value of the same key, if repeated."""
    if isinstance(kind, inspect.Metadata):
        value, respell = _read(value, kind.type, earlier, depth), (kind.extra or {}).get(_RESPELL)
        return respell(value) if respell else value
    if isinstance(kind, inspect.UnionType):  # an optional value
        return _read(value, kind.types[0], earlier, depth)
    if value is None:
        return _ZEROS.get(type(kind))
    if isinstance(value, str):
        return _text(value)
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise ValueError("nested too deeply")
    if not isinstance(value, dict | _Members):
        item_kind = kind.item_type if isinstance(kind, inspect.CollectionType) else _ANY
        return [_read(item, item_kind, None, depth + 1) for item in value]
    members = value.items() if isinstance(value, dict) else value
    result = dict(earlier) if isinstance(earlier, dict) else {}
    if isinstance(kind, inspect.StructType):
        _set_fields(result, members, _fields(kind.cls), depth + 1)
    else:
        item_kind = kind.value_type if isinstance(kind, inspect.DictType) else _ANY
        result.update(
            (_text(key), _read(item, item_kind, None, depth + 1)) for key, item in members
        )
    return result


def _set_fields(
    result: dict[str, Any],
    members: Iterable[tuple[str, Any]],
    fields: dict[str, tuple[str, inspect.Type]],
    depth: int,
) -> None:
    for key, value in members:
        name, kind = fields.get(key.casefold()) or (_text(key), _ANY)
        if value is None:
            if isinstance(kind, _NULLABLE):
                result.pop(name, None)
        elif type(value) is int and value == 0 and isinstance(kind, inspect.IntType):
            result.pop(name, None)
        else:
            result[name] = _read(value, kind, result.get(name), depth)


def _text(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


@cache
def _fields(struct: type) -> dict[str, tuple[str, inspect.Type]]:
    """A struct's JSON names and types, by the names in lower case."""
    fields = _type_info(struct).fields
    return {field.encode_name.casefold(): (field.encode_name, field.type) for field in fields}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_type_info: Callable[[Any], Any] = cache(inspect.type_info)
_parse = json.JSONDecoder(object_pairs_hook=_Members, parse_constant=_refuse_constant).decode
