"""No API reply has a field that NATS lacks. `tests/support/schemas.py` holds every test to that."""

import pytest

from tests.support import schemas, tools
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
def _needs_the_schemas():
    tools.require_program("go")


async def replies(server):
    """The replies about a stream, its source, its mirror and its consumer, by request."""
    client, found = await server.raw(), {}
    configs = {"O": {}, "S": {"sources": [{"name": "O"}]}, "M": {"mirror": {"name": "O"}}}
    for name, config in configs.items():
        await client.api(f"STREAM.CREATE.{name}", {"name": name, **config})
    await client.request("O")

    async def copied():
        infos = (await client.api("STREAM.LIST"))["streams"]
        return all(info["state"]["messages"] for info in infos)

    await eventually(copied)
    consumer = {"stream_name": "O", "config": {"durable_name": "c", "ack_policy": "explicit"}}
    requests = {
        **{f"STREAM.INFO.{name}": None for name in configs},
        **{f"STREAM.UPDATE.{name}": {"name": name, **each} for name, each in configs.items()},
        "CONSUMER.CREATE.O.c": consumer,
        "STREAM.MSG.GET.S": {"seq": 1},
        **dict.fromkeys(["INFO", "STREAM.LIST", "STREAM.NAMES", "STREAM.INFO.NONE"]),
        **dict.fromkeys(["CONSUMER.INFO.O.c", "CONSUMER.LIST.O", "CONSUMER.NAMES.O"]),
        **dict.fromkeys(["CONSUMER.PAUSE.O.c", "CONSUMER.RESET.O.c", "CONSUMER.DELETE.O.c"]),
        **dict.fromkeys(["STREAM.PURGE.O", "STREAM.DELETE.O"]),
    }
    for subject, body in requests.items():
        found[subject] = await client.api(subject, body)
    return found


def paths(value, path=""):
    if isinstance(value, list):
        return {found for item in value for found in paths(item, f"{path}[]")}
    if isinstance(value, dict) and not path.endswith(".metadata"):
        return {path}.union(*(paths(inner, f"{path}.{name}") for name, inner in value.items()))
    return {path}


async def test_replies_have_only_fields_that_nats_server_sends(nats_server, jetray_server):
    theirs, ours = await replies(nats_server), await replies(jetray_server)
    more = [(each, path) for each in ours for path in paths(ours[each]) - paths(theirs[each])]
    # One node is a cluster of one, and says so where a standalone nats-server does not.
    assert [(subject, path) for subject, path in more if ".cluster" not in path] == []


async def test_the_audit_finds_an_undefined_field_at_any_depth(nats_server):
    found = await replies(nats_server)
    info, listing = found["STREAM.INFO.M"], found["CONSUMER.LIST.O"]
    assert schemas.violations(info) == schemas.violations(listing) == []
    info["mirror"]["seq"] = listing["consumers"][0]["extra"] = 1
    assert [each.partition(" at ")[2] for each in schemas.violations(info)] == [
        "$.mirror.seq: NATS has no such field"
    ]
    assert "$.consumers[].extra" in schemas.violations(listing)[0]
