"""A node's identity, which lives in its data directory. An empty directory is a new node.

There are two copies, each with a checksum, so damage to one loses nothing.
"""

import secrets
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, Struct, field, json
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from jetray.actors.reserve import save_file
from jetray.files import make_directory
from jetray.store.disk.two_copy_file import TwoCopyFile

# It also stands for the kinds of entry that the node's logs may hold. A node saves its identity
# before it opens a log, so an earlier release refuses the directory before it can misread one.
FORMAT = 2
_FILES = ("node.json", "node.copy.json")

T = TypeVar("T")


class DataDirError(Exception):
    """A data directory cannot be used. The message is for the operator."""


class _Versioned(Struct):
    format: int = field(name="format")


class NodeIdentity(Struct, frozen=True):
    """Which node a data directory is, and which cluster it belongs to."""

    format: int = field(name="format")
    id: str = field(name="id")
    cluster: str = field(name="cluster")
    incarnation: int = field(name="life", default=0)  # how often its node actor has started
    # It has had a catalog, so having none means that it was lost.
    joined: bool = field(name="joined", default=False)
    checksum: str = field(name="checksum", default="")  # of the other fields, as they were read


def read_json(path: Path, kind: type[T]) -> T | None:
    """Read a JSON file that has a format version. Returns None if the file does not exist."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        version = json.decode(data, type=_Versioned).format
        if not 1 <= version <= FORMAT:
            raise DataDirError(f"{path} has format {version}, and this jetray reads up to {FORMAT}")
        return json.decode(data, type=kind)
    except (DecodeError, UnicodeDecodeError) as error:
        raise DataDirError(f"{path} is damaged: {error}") from None


def write_json(path: Path, content: Struct) -> None:
    save_file(path, json.format(json.encode(content)) + b"\n")


def read(directory: Path) -> NodeIdentity | None:
    """Return the newer intact copy, or None. If all copies are damaged, raise the first error."""
    copies = _copies(directory)
    return copies.read_newest(_read_copy, attrgetter("incarnation", "joined"), DataDirError)


def save(directory: Path, identity: NodeIdentity) -> None:
    for path in _copies(directory).in_turn():
        write_json(path, _sealed(replace(identity, format=FORMAT)))


def _copies(directory: Path) -> TwoCopyFile[Path]:
    return TwoCopyFile([directory / name for name in _FILES])


def _read_copy(path: Path) -> NodeIdentity | None:
    copy = read_json(path, NodeIdentity)
    if copy is not None and copy.checksum not in ("", _sealed(copy).checksum):
        raise DataDirError(f"{path} is damaged: its checksum is wrong")
    return copy


def _sealed(identity: NodeIdentity) -> NodeIdentity:
    content = json.encode([identity.id, identity.cluster, identity.incarnation, identity.joined])
    return replace(identity, checksum=xxh3_64_hexdigest(content))


def load_or_create(directory: Path, cluster: str) -> NodeIdentity:
    """Return the identity in a directory, creating a new node there if it has none."""
    identity = read(directory)
    if identity is None:
        if any((directory / "replicas").glob("*")):
            raise DataDirError(
                f"{directory} has replicas but no {_FILES[0]}; restore that file,"
                " or empty the directory to make it a new node"
            )
        identity = _sealed(NodeIdentity(FORMAT, secrets.token_hex(4), cluster))
        make_directory(directory)
        save(directory, identity)
    elif identity.cluster != cluster:
        raise DataDirError(f"{directory} belongs to another cluster")
    return identity
