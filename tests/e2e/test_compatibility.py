"""The manual's compatibility/fields.md lists all that NATS defines, and how jetray treats it."""

import json
import re

import pytest

from jetray.gateway.api.call_table import CALLS, SELF_REPLYING
from jetray.wire.api_call import declared_in
from loadtest.brokers import ROOT
from tests.support import schemas, tools

PAGE = (ROOT / "docs/reference/compatibility/fields.md").read_text()
STREAM, SOURCE, CONSUMER = "Stream config", "A source or a mirror", "Consumer config"
SUBJECTS = "API subjects"
# The calls under $JS.API that the dispatcher answers, by action.
JETSTREAM = {
    call.action: call
    for call in CALLS.values()
    if call.subject.startswith("$JS.API.")
    and not call.subject.endswith(".>")
    and call not in declared_in(*SELF_REPLYING)
}
# The names that follow a subject, where they are not a stream's, or a stream's and a consumer's.
NAMES = {
    "INFO": "",
    "STREAM.NAMES": "",
    "STREAM.LIST": "",
    "CONSUMER.NAMES": ".S",
    "CONSUMER.LIST": ".S",
    "ACCOUNT.PURGE": ".A",
    "DIRECT.GET": ".S",
}
NAMES_BY_FAMILY = {"STREAM": ".S", "CONSUMER": ".S.C", "ACCOUNT": ".A.S", "META": "", "SERVER": ""}
SAMPLES = {"string": "x", "integer": 1, "boolean": True, "array": [], "object": {}}


@pytest.fixture(autouse=True)
def _needs_the_schemas():
    tools.require_program("go")


def marks(heading):
    """(name, status) for each name in the table under a heading."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (Supported|Different|Refused) \|([^|]*)\|", section, re.MULTILINE)
    return [(name, status) for status, names in rows for name in re.findall(r"`(.+?)`", names)]


def fields(schema, prefix=""):
    """Each field's dotted path and its own schema, at any depth."""
    found = {}
    for part in (*schema.get("allOf", ()), *schema.get("oneOf", ()), schema.get("items", {})):
        found |= fields(part, prefix) if part else {}
    for name, inner in schema.get("properties", {}).items():
        found |= {prefix + name: inner, **fields(inner, f"{prefix}{name}.")}
    return found


def defined(heading):
    name = "consumer_configuration" if heading == CONSUMER else "stream_configuration"
    found = fields(schemas.load(f"jetstream.api.v1.{name}"))
    copied = {path for path in found if path.startswith(("mirror.", "sources."))}
    if heading == SOURCE:
        return {path.partition(".")[2]: found[path] for path in copied}
    return {path: inner for path, inner in found.items() if path not in copied}


def sample(schema):
    if "enum" in schema:
        return schema["enum"][0]
    kind = schema.get("type", "string")
    return SAMPLES[kind if isinstance(kind, str) else kind[0]]


def setting(path, found):
    """An object in which only this field is set."""
    value = sample(found[path])
    while path:
        path, _, name = path.rpartition(".")
        value = {name: value}
        if path and sample(found[path]) == []:
            value = [value]
    return value


def refuses(answer, path):
    """Whether the field itself was refused, and not only the value that stood in for one."""
    reason = answer.get("error", {}).get("description", "")
    named = any(token in reason for token in path.split("."))
    return named and bool(re.search("unknown field|not supported by|not permitted", reason))


@pytest.mark.parametrize("heading", [STREAM, SOURCE, CONSUMER])
def test_every_field_of_the_schemas_is_marked_once(heading):
    assert sorted(name for name, _ in marks(heading)) == sorted(defined(heading))


def test_every_api_subject_is_marked_once():
    code = "".join(path.read_text() for path in (schemas.module() / "api").glob("*.go"))
    known = {subject.rstrip(".") for subject in re.findall(r'"\$JS\.API\.([A-Z._]+)', code)}
    assert sorted(name for name, _ in marks(SUBJECTS)) == sorted(known | set(JETSTREAM))


@pytest.mark.parametrize("heading", [STREAM, SOURCE, CONSUMER])
async def test_just_the_fields_that_are_marked_so_are_refused_by_name(jetray_server, heading):
    client, found, refused = await jetray_server.raw(), defined(heading), set()
    await client.api("STREAM.CREATE.S", {"name": "S"})
    for path in found:
        config = setting(path, found)
        if heading == CONSUMER:
            answer = await client.api("CONSUMER.CREATE.S", {"stream_name": "S", "config": config})
        else:
            # An update of a stream that does not exist judges the config, and makes nothing.
            config = {"sources": [{"name": "O"} | config]} if heading == SOURCE else config
            answer = await client.api("STREAM.UPDATE.T", config | {"name": "T"})
        if refuses(answer, path):
            refused.add(path)
    assert refused == {name for name, status in marks(heading) if status == "Refused"}


async def test_every_marked_subject_is_answered(jetray_server):
    client = await jetray_server.raw()
    await client.api("STREAM.CREATE.S", {"name": "S", "allow_direct": True})
    await client.api("CONSUMER.CREATE.S.C", {"stream_name": "S", "config": {"durable_name": "C"}})
    for subject, _ in sorted(marks(SUBJECTS), key=lambda mark: "DELETE" in mark[0]):
        names = NAMES.get(subject, NAMES_BY_FAMILY.get(subject.partition(".")[0]))
        answer = await client.request(f"$JS.API.{subject}{names}", b'{"no_wait":true}')
        assert answer.status != "503", subject


async def test_requests_take_the_fields_of_their_schemas(jetray_server):
    client, unknown = await jetray_server.raw(), set()
    await client.api("STREAM.CREATE.S", {"name": "S"})
    await client.api("CONSUMER.CREATE.S.C", {"stream_name": "S", "config": {"durable_name": "C"}})
    for subject, call in JETSTREAM.items():
        kind = call.response_type.removeprefix(schemas.PREFIX).removesuffix("_response")
        found = fields(schemas.load(f"{kind}_request") or {})
        names = NAMES.get(subject, NAMES_BY_FAMILY.get(subject.partition(".")[0]))
        # Those with a config have been tried above, and a move's own request has no schema.
        for path in () if "num_replicas" in found or "config" in found else found:
            reply = await client.request(f"$JS.API.{subject}{names}", setting(path, found))
            if "unknown field" in json.dumps(reply.json()):
                unknown.add((subject, path))
    assert unknown == {("CONSUMER.NAMES", "subject")}
