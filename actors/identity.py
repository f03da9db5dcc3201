"""A node's identity, which lives in its data directory. An empty directory is a new node."""

import secrets
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, Struct, json

from jetray.actors.disk import make_directory, replace_file

FORMAT = 1
_FILE = "node.json"

T = TypeVar("T")


class DataError(Exception):
    """A data directory cannot be used. The message is for the operator."""


class _Versioned(Struct):
    format: int


class Identity(Struct, frozen=True):
    format: int
    id: str
    cluster: str
    life: int = 0  # how often its node actor has started
    joined: bool = False  # it has had a catalog, so having none means that it was lost


def read_file(path: Path, kind: type[T]) -> T | None:
    """A JSON file with a format version, or None if there is none."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        version = json.decode(data, type=_Versioned).format
        if version != FORMAT:
            raise DataError(f"{path} has format {version}, and this jetray reads format {FORMAT}")
        return json.decode(data, type=kind)
    except (DecodeError, UnicodeDecodeError) as error:
        raise DataError(f"{path} is damaged: {error}") from None


def write_file(path: Path, content: Struct) -> None:
    replace_file(path, json.format(json.encode(content)) + b"\n")


def read(directory: Path) -> Identity | None:
    return read_file(directory / _FILE, Identity)


def save(directory: Path, identity: Identity) -> None:
    write_file(directory / _FILE, identity)


def establish(directory: Path, cluster: str) -> Identity:
    """The node in this directory, which is made if there is none."""
    identity = read(directory)
    if identity is None:
        if any((directory / "replicas").glob("*")):
            raise DataError(
                f"{directory} has replicas but no {_FILE}; restore that file,"
                " or empty the directory to make it a new node"
            )
        identity = Identity(FORMAT, secrets.token_hex(4), cluster)
        make_directory(directory)
        save(directory, identity)
    elif identity.cluster != cluster:
        raise DataError(f"{directory} belongs to another cluster")
    return identity
