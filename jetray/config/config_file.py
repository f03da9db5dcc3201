"""Reads a YAML configuration file into a `Config`, and writes one back out.

Every error names the file, the line and the key, and no error or dump shows a secret.
"""

import difflib
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct, inspect, structs

from jetray.config.schema import Config, by_key, key_of
from jetray.gateway.auth.config import TlsConfig
from jetray.gateway.auth.tls import server_context

MAX_FILE_BYTES = 1 << 20

_QUANTITY = re.compile(r"(\d[\d_]*\.?\d*|\.\d+) *([a-zµ]*) *")
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    # As in nats-server's files: 1K is a thousand, 1KB and 1KiB are 1,024.
    for suffix, base in {"": 1000, "b": 1024, "i": 1024, "ib": 1024}.items()
}
_SECONDS = {
    name: Decimal(seconds)
    for names, seconds in {
        "ns": "1e-9",
        "us µs": "1e-6",
        "ms": "1e-3",
        "s sec secs second seconds": "1",
        "m min mins minute minutes": "60",
        "h hr hrs hour hours": "3600",
        "d day days": "86400",
    }.items()
    for name in names.split()
}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_VARIABLE = re.compile(r"\$\{(?:(\w+)|file:([^}]+))\}")

_SECRETS = ("token", "link_secret", "password")  # these keys, at any depth
_OLD_MASK = re.compile(r"\(secret of .*\)", re.DOTALL)  # from earlier releases' `config show`
_OTHER_VARIABLE = re.compile(r"\$[A-Z_][A-Z0-9_]*|\$\{.*\}")  # as a shell or nats-server has them
_YAML_TAGS = "tag:yaml.org,2002:"
_MASK = ("hidden",)  # a list, which no release takes for a secret


class ConfigError(Exception):
    """A configuration file cannot be used. The message names the file, the line and the key."""


def load(path: Path | None) -> Config:
    """Read a configuration file. With no path, return the defaults."""
    return load_with_keys(path)[0]


def load_with_keys(path: Path | None) -> tuple[Config, list[str]]:
    """Load a file, and also list the keys that it gives a value, such as `hosts.port`."""
    if path is None:
        return Config(), []
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path}: a configuration file may have at most {MAX_FILE_BYTES} bytes")
    reader = _Reader(str(path), os.environ)
    return _parse(data, str(path), reader), reader.keys


def parse(data: bytes | str, source: str = "config", env: Mapping[str, str] = os.environ) -> Config:
    """Read a configuration from YAML text. Errors name `source`, and paths are relative to it."""
    return _parse(data, source, _Reader(source, env))


def _parse(data: bytes | str, source: str, reader: "_Reader") -> Config:
    try:
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = error.problem
        if problem and problem.startswith("found undefined"):  # the rest would show the value
            problem = "a value that starts with * or ! needs quotes"
        if ":\xa0".encode() in (data if isinstance(data, bytes) else data.encode()):
            problem = f"{problem}; a colon is followed by a non-breaking space"
        raise ConfigError(f"{source}:{line}: not YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"{source}: not YAML: {str(error).splitlines()[0]}") from None
    return Config() if root is None else reader.read(root, inspect.type_info(Config), Config(), "")


def dump(config: Config) -> str:
    """Write `config` as YAML that reads back the same, once its hidden secrets are filled in."""
    tree = _to_yaml_data(config)
    unset = [key for key in _SECRETS if tree.get(key) == ""]
    tree = {key: value for key, value in tree.items() if key not in unset}
    comments = "".join(f"# {key}: is not set\n" for key in unset)
    return comments + yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_mask(self, mask: tuple[str]) -> yaml.Node:
        return self.represent_sequence(f"{_YAML_TAGS}seq", mask, flow_style=True)

    def represent_text(self, text: str) -> yaml.Node:
        """Put unprintable text in double quotes, the only style that escapes every control code."""
        return self.represent_scalar(f"{_YAML_TAGS}str", text, None if text.isprintable() else '"')


_Dumper.add_representer(tuple, _Dumper.represent_mask)
_Dumper.add_representer(str, _Dumper.represent_text)


def _to_yaml_data(value: Any) -> Any:
    match value:
        case Struct():
            return {
                key: _MASK if key in _SECRETS and each else _to_yaml_data(each)
                for key, each in by_key(value).items()
            }
        case dict():
            return {name: _to_yaml_data(each) for name, each in value.items()}
        case tuple():
            return [_to_yaml_data(each) for each in value]
        case float():
            return f"{Decimal(str(value)).normalize():f}s"
        case int() if value >= 1 << 20 and value % (1 << 20) == 0:
            return f"{value >> 20}MB"
    return value


def parse_size(text: str) -> int:
    """Parse a whole number, perhaps with a unit: 4096, 64KB, 1.5 GiB, 10k."""
    sign, text = (-1, text[1:]) if text.startswith("-") else (1, text)
    match = _QUANTITY.fullmatch(text.lower())
    if match and match[2] in _BYTES:
        size = Decimal(match[1]) * _BYTES[match[2]]
        if size == int(size) and size < 1 << 63:
            return sign * int(size)
    raise ValueError("expected a whole number or a size, such as 1000 or 64MB")


def parse_duration(text: str) -> float:
    """Parse a duration, such as 10, 250ms, 1h30m or 2 minutes, into seconds."""
    text = text.lower()
    parts = _QUANTITY.findall(text)
    if len(parts) == 1 and not parts[0][1]:
        parts = [(parts[0][0], "s")]
    if not parts or _QUANTITY.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError("expected a duration, such as 500ms, 10s or 1h30m")
    return float(sum(Decimal(number) * _SECONDS[unit] for number, unit in parts))


class _Reader:
    """Converts YAML nodes to the types of the settings, and names the place of any error."""

    def __init__(self, source: str, env: Mapping[str, str]) -> None:
        self._source = source
        self._env = env
        self.keys: list[str] = []  # the keys that have been given a value

    def read(self, node: yaml.Node, kind: inspect.Type, default: Any, key: str) -> Any:
        try:
            if not node.tag.startswith(_YAML_TAGS):
                raise ValueError("a value that starts with ! needs quotes")
            if node.tag.endswith(":null"):
                if isinstance(kind, inspect.StructType | inspect.DictType):
                    return default
                raise ValueError("has no value")
            match kind:
                case inspect.StructType():
                    return self._struct(node, kind, default, key)
                case inspect.DictType(value_type=inspect.StructType() as of):
                    return {
                        name: self.read(value, of, of.cls(), f"{key}.{name}")
                        for name, (_, value) in self._mapping(node, key).items()
                    }
                case inspect.VarTupleType():
                    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
                    return tuple(self.read(item, kind.item_type, None, key) for item in items)
            if key.rpartition(".")[2] in _SECRETS:
                _check_secret(node, key)
            if not isinstance(node, yaml.ScalarNode):
                raise ValueError("expected a single value")
            self.keys.append(key)
            text = _VARIABLE.sub(self._variable, node.value)
            if text and key.endswith("_file"):
                return str(self._path(text))
            return _parse_scalar(text, kind, default, key)
        except ValueError as error:
            raise self._error(node, key, str(error)) from None

    def _struct(self, node: yaml.Node, kind: inspect.StructType, default: Any, key: str) -> Any:
        fields = {key_of(field): field for field in kind.fields}
        changes: dict[str, Any] = {}
        defaults = structs.asdict(default) if default else {f.name: f.default for f in kind.fields}
        in_braces = isinstance(node, yaml.MappingNode) and node.flow_style
        for written, (name_node, value) in self._mapping(node, key).items():
            name = written.lower().replace("-", "_")
            inner = f"{key}.{name}".removeprefix(".")
            if name not in fields and in_braces and value.value == "":
                # The error does not repeat the key, which may be part of a secret.
                advice = "put a space after each colon, and quotes around a value with a comma"
                raise self._error(name_node, key, f"has an unknown key with no value; {advice}")
            if name not in fields:
                raise self._error(name_node, inner, _unknown_key_message(name, kind))
            field = fields[name]
            if field.name in changes:
                raise self._error(name_node, inner, "is given twice")
            changes[field.name] = self.read(value, field.type, defaults[field.name], inner)
        made = kind.cls(**defaults | changes)
        if isinstance(made, TlsConfig):
            server_context(made)
        return made

    def _mapping(self, node: yaml.Node, key: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise ValueError("expected keys and values")
        found: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise self._error(name, key, "expected a key")
            if name.value in found:
                raise self._error(name, f"{key}.{name.value}".removeprefix("."), "is given twice")
            found[name.value] = name, value
        return found

    def _path(self, text: str) -> Path:
        return (Path(self._source).parent / Path(text).expanduser()).absolute()

    def _variable(self, match: re.Match[str]) -> str:
        if match[2]:
            return _read_secret(self._path(match[2]))
        if not self._env.get(match[1]):
            raise ValueError(f"the environment variable {match[1]} is not set")
        return self._env[match[1]]

    def _error(self, node: yaml.Node, key: str, problem: str) -> ConfigError:
        place = f"{self._source}:{node.start_mark.line + 1}"
        return ConfigError(f"{place}: {key}: {problem}" if key else f"{place}: {problem}")


def _check_secret(node: yaml.Node, key: str) -> None:
    """Refuse a placeholder for a secret, since anyone could log in with it."""
    if isinstance(node, yaml.SequenceNode):
        is_masked = tuple(item.value for item in node.value) == _MASK
    else:
        is_masked = isinstance(node, yaml.ScalarNode) and bool(_OLD_MASK.fullmatch(node.value))
    if is_masked:
        raise ValueError("`jetray config show` has hidden this secret; write the real one")
    if not isinstance(node, yaml.ScalarNode):
        return
    if key in _SECRETS and not node.value:
        raise ValueError(
            "is empty, as an earlier `jetray config show` left a secret;"
            " write the real one, or remove the line to have none"
        )
    if _OTHER_VARIABLE.fullmatch(node.value) and not _VARIABLE.search(node.value):
        raise ValueError("looks like a variable; write it as ${NAME} or ${file:PATH}")


def _read_secret(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            secret = file.read(MAX_FILE_BYTES).strip()
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    if not secret:
        raise ValueError(f"{path} is empty")
    return secret


def _unknown_key_message(name: str, kind: inspect.StructType) -> str:
    keys = [key_of(field) for field in kind.fields]
    keys += [
        f"{key_of(field)}.{key_of(inner)}"
        for field in kind.fields
        if isinstance(field.type, inspect.StructType)
        for inner in field.type.fields
    ]
    near = difflib.get_close_matches(name, keys, 1)
    if not near:
        return "unknown key"
    section, dot, key = near[0].partition(".")
    nested = f" Write it nested, as `{section}: {{{key}: ...}}`" if dot else ""
    return f"unknown key; did you mean {near[0]}?{nested}"


def _parse_scalar(text: str, kind: inspect.Type, default: Any, key: str) -> Any:
    match kind:
        case inspect.StrType():
            return text
        case inspect.BoolType() if text.lower() in _TRUTH:
            return _TRUTH[text.lower()]
        case inspect.BoolType():
            raise ValueError("expected true or false")
        case inspect.LiteralType() if text.lower() in kind.values:
            return text.lower()
        case inspect.LiteralType():
            raise ValueError(f"expected one of {', '.join(map(str, kind.values))}")
        case inspect.UnionType(types=(inspect.IntType() as count, inspect.LiteralType() as words)):
            chosen = words if text.lower() in words.values else count
            return _parse_scalar(text, chosen, 1, key)
        case inspect.IntType():
            return _check_bounds(parse_size(text.strip()), kind, default)
        case inspect.FloatType():
            return _check_bounds(parse_duration(text.strip()), kind, default)
    raise TypeError(f"{key} has a type that a file cannot give")


def _check_bounds(value: float, kind: inspect.IntType | inspect.FloatType, default: float) -> float:
    """Check a number's bounds.

    A field that states no lower bound must be positive, or no lower than a default that is not.
    """
    least = kind.ge if kind.ge is not None else default if default <= 0 else None
    if least is None and value <= 0:
        raise ValueError("must be above 0")
    if least is not None and value < least:
        raise ValueError(f"must be at least {least}")
    if kind.le is not None and value > kind.le:
        raise ValueError(f"must be at most {kind.le}")
    return value
