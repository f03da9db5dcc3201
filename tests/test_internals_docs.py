"""Every path, class and member that the internals manual names in backticks exists."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted((ROOT / "docs/internals").glob("*.md"))
FOLDERS = "jetray", "actors", "gateway", "compiling", "tests", "loadtest", "examples", "docs", ".ci"
# etcd's, msgspec's and Python's
FOREIGN = {"Ready", "Struct", "Any", "Final", "Protocol", "TYPE_CHECKING", "TypeError"}

_PATH = re.compile(rf"({'|'.join(map(re.escape, FOLDERS))})/[\w./-]*")
_CLASS = re.compile(r"([A-Z]\w*[a-z]\w*)(?:\.(\w+))?")
_CONSTANT_OR_PRIVATE = re.compile(r"_\w+|[A-Z]+(_[A-Z]+)+")


def quoted(text):
    """The spans in backticks, outside code blocks."""
    return set(re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL)))


def members_of(cls):
    """The names that a class's body defines, and the attributes that it sets on `self`."""
    for node in cls.body:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield name
            case ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
                yield name
    for node in ast.walk(cls):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


class Code:
    """The classes, with their own members, and the words of the source and of the tests."""

    def __init__(self):
        self.members, self.words = defaultdict(set), set()
        for folder in ("jetray", "actors", "gateway", "tests"):
            for path in set((ROOT / folder).rglob("*.py")) - {Path(__file__)}:
                text = path.read_text()
                self.words.update(re.findall(r"\w+", text))
                for node in ast.parse(text).body:
                    if isinstance(node, ast.ClassDef):
                        self.members[node.name].update(members_of(node))

    def lacks(self, name):
        if name in FOREIGN:
            return False
        if _PATH.fullmatch(name):
            return not (ROOT / name).exists()
        if found := _CLASS.fullmatch(name):
            members = self.members.get(found[1])
            return members is None or found[2] not in {None, *members}
        return bool(_CONSTANT_OR_PRIVATE.fullmatch(name)) and name not in self.words


@pytest.fixture(scope="module")
def code():
    return Code()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_only_what_exists(page, code):
    assert sorted(filter(code.lacks, quoted(page.read_text()))) == []


def test_a_stale_name_is_found(code):
    stale = {"jetray/raft/gone.py", "Driver.gone", "GoneDriver", "GoneDriver.flush", "_GONE_RULES"}
    current = {"jetray/raft/peer.py", "gateway/", "Driver.flush", "Driver.raft", "Wait.APPLIED"}
    text = " ".join(f"`{name}`" for name in stale | current) + "\n```\n`Example.only`\n```"
    assert set(filter(code.lacks, quoted(text))) == stale


def test_the_index_links_every_page():
    links = re.findall(r"\]\((\w+\.md)\)", (ROOT / "docs/internals/README.md").read_text())
    assert {*links, "README.md"} == {page.name for page in PAGES}
