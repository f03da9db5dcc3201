"""No module but those made for it uses a private API of Ray or nats-py, and none uses mocks."""

import ast
import re
from pathlib import Path

import pytest
from nats.aio.client import Client
from nats.aio.msg import Msg

ROOT = Path(__file__).parent.parent
ALLOWED = {
    ROOT / "actors/ray/compat.py": "ray",
    ROOT / "actors/ray/autoscaler_compat.py": "ray",
    ROOT / "jetray/nats_compat.py": "nats",
}

_PRIVATE_PATH = re.compile(r"(ray|nats)(\.\w+)*\._[a-z][\w.]*|(ray)\.(core|scripts)\b[\w.]*")
_NATS_MEMBERS = {name for name in [*dir(Client()), *dir(Msg(None))] if re.match("_[a-z]", name)}


def private_uses(source):
    """Yields the library and the text of each private import, name, override or keyword."""
    for node in ast.walk(ast.parse(source)):
        paths = []
        match node:
            case ast.Import(names):
                paths = [each.name for each in names]
            case ast.ImportFrom(module, names):
                paths = [f"{module}.{each.name}" for each in names]
            case ast.Constant(str(text)):
                paths = [text]
            case ast.Attribute(owner, name):
                paths = [ast.unparse(node)]
                if name in _NATS_MEMBERS and ast.unparse(owner) != "self":
                    yield "nats", paths[0]
            case ast.keyword(str(name)) if name.startswith("_"):
                yield "nats" if name in _NATS_MEMBERS else "ray", name
            case ast.ClassDef(_, bases) if {"Client", "LenientClient"} & {*map(ast.unparse, bases)}:
                for inner in ast.walk(node):
                    name = getattr(inner, "name", None) or getattr(inner, "attr", None)
                    if name in _NATS_MEMBERS:
                        yield "nats", name
        for path in paths:
            if _PRIVATE_PATH.fullmatch(path):
                yield path.partition(".")[0], path
            elif re.fullmatch(r"(unittest|mock)(\.\w+)*", path):
                yield "mock", path


def test_private_apis_are_used_only_in_their_compat_modules():
    folders = ["actors", "gateway", "jetray", "examples"]
    files = {path.resolve() for folder in folders for path in (ROOT / folder).rglob("*.py")}
    allowed = {path.resolve(): library for path, library in ALLOWED.items()}
    assert allowed.keys() <= files
    assert [
        f"{path}: {use}"
        for path in sorted(files)
        for library, use in private_uses(path.read_text())
        if allowed.get(path) != library
    ] == []


@pytest.mark.parametrize(
    ("library", "source"),
    [
        ("ray", "import ray._private.services"),
        ("ray", "from ray import _raylet"),
        ("ray", "from ray.autoscaler._private.local import config"),
        ("ray", "from ray.core.generated import gcs_service_pb2"),
        ("ray", "ray._private.worker.global_worker"),
        ("ray", "resolve_name('ray._private.utils')"),
        ("ray", "ray.init(_temp_dir='/tmp')"),
        ("nats", "class Own(Client):\n    def _build_message(self): ..."),
        ("nats", "class Own(LenientClient):\n    def peek(self): return self._subs"),
        ("nats", "client._flush_pending()"),
        ("nats", "Msg(client, _sid=1)"),
        ("mock", "from unittest import mock"),
    ],
)
def test_each_kind_of_private_use_is_found(library, source):
    assert {found for found, _ in private_uses(source)} == {library}
