"""No encoded schema changes unnoticed, and none depends on a Python name."""

import ast
import re
from pathlib import Path

import msgspec
import pytest

from tests.formats import schemas
from tests.support.modules import import_all

CHANGED = "a schema has changed: see Formats in docs/internals/testing.md for what that takes"


@pytest.fixture(scope="module")
def sources():
    """Each module of jetray, with its syntax tree."""
    return [
        (module, ast.parse(Path(module.__file__).read_text()))
        for module in import_all()
        if module.__file__.endswith(".py")
    ]


@pytest.fixture(scope="module")
def structs(sources):
    """Each struct's class, with the statement that declares it."""
    classes = {
        getattr(module, node.name): node
        for module, tree in sources
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    }
    return {cls: node for cls, node in classes.items() if issubclass(cls, msgspec.Struct)}


def reached_from(*sections):
    kinds = [schemas.declared(location) for section in sections for location in section.values()]
    return {cls: info for kind in kinds for cls, info in schemas.structs_in(kind).items()}


def keyword(keywords, name):
    """The literal that is given for a keyword, or None."""
    values = [each.value for each in keywords if each.arg == name]
    return values[0].value if values and isinstance(values[0], ast.Constant) else None


def test_schemas_equal_their_snapshot():
    assert schemas.render() == schemas.SNAPSHOT.read_text(), CHANGED


def test_schemas_of_api_calls_equal_their_snapshot():
    new_call = "For a new call, run `python -m tests.formats schemas`. Otherwise, "
    assert schemas.render_api() == schemas.API_SNAPSHOT.read_text(), new_call + CHANGED


def test_every_tag_is_spelled_out(structs):
    tags = {cls: cls.__struct_config__.tag for cls in structs}
    assert len([tag for tag in tags.values() if tag is not None]) > 100
    assert tags == {cls: keyword(node.keywords, "tag") for cls, node in structs.items()}


def test_every_stored_field_name_is_spelled_out(structs):
    fields = [
        (cls.__name__, statement)
        for cls, info in reached_from(schemas.STORED).items()
        for statement in structs[cls].body
        if isinstance(statement, ast.AnnAssign) and not info.array_like
    ]
    assert len(fields) > 200
    assert [
        f"{owner}.{field.target.id}"
        for owner, field in fields
        if not keyword(getattr(field.value, "keywords", []), "name")
    ] == []


def test_whatever_is_decoded_is_in_the_snapshot(sources, structs):
    decoder = re.compile(r"msgpack\.(decode|Decoder)|(\w+\.)?(read_file|decode_request)")
    decoded = {cls for cls in structs if cls.__struct_config__.tag is not None}
    for module, tree in sources:
        for call in ast.walk(tree):
            if isinstance(call, ast.Call) and decoder.fullmatch(ast.unparse(call.func)):
                given = [each.value for each in call.keywords if each.arg == "type"]
                kind = ast.unparse((given or call.args)[-1])
                if kind not in ("cls", "kind"):  # generic code, whose callers name the type
                    decoded |= schemas.structs_in(eval(kind, vars(module))).keys()
    assert len(decoded) > 150
    of_calls = {cls for kind in schemas.api_schemas().values() for cls in schemas.structs_in(kind)}
    assert decoded - reached_from(*schemas.SECTIONS.values()).keys() - of_calls == set()
