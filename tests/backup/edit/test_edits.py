"""Nothing that an edit is to remove remains anywhere in its result."""

import json
import re
from base64 import b64decode, b64encode

import pytest
from nats.js.api import StreamSource

from jetray.backup.edit.obfuscation import Obfuscator
from jetray.backup.format.compression import Decompressor
from tests.backup.client.test_online import ROWS
from tests.backup.restore.test_restored import reaches
from tests.backup.samples import offline, online, read_backup, write_backup
from tests.backup.storage.test_sets import local
from tests.e2e.cluster.test_security import PATIENT, running


def all_text(path):
    """Every file, unpacked, and what its JSON holds in base64; in lower case."""
    text = b""
    for file in path.iterdir():
        data = file.read_bytes()
        text += b"".join(Decompressor().feed(data)) if file.suffix == ".s2" else data
    hidden = re.findall(rb'"(?:key|reason)":"([A-Za-z0-9+/=]*)"', text)
    return b" ".join([text, *map(b64decode, hidden)]).lower()


async def test_obfuscation_leaves_no_planted_name_and_a_group_that_works(tmp_path):
    a, b, login = tmp_path / "a", tmp_path / "b", ("--token", "t")
    settings = "accounts: {acmecorp: {users: {u: {token: t}}}}\n" + PATIENT
    async with running(tmp_path / "data", settings) as (_, server):
        js, raw = (
            (await server.connect(token="t")).jetstream(timeout=30),
            await server.raw(auth_token="t"),
        )
        await js.add_stream(name="acme-origin")
        await js.publish("acme-origin", b"acme's first")
        config = {
            "name": "acme-stream",
            "description": "of acme",
            "subjects": ["acme.>"],
            "retention": "interest",
            "metadata": {"acme": "acme", "_nats.acme": "acme", "_nats.src.domain": "acme"},
            "republish": {"src": "acme.*", "dest": "to-acme.{{split(1,acme)}}"},
            "sources": [
                {"name": "acme-origin"},
                {"name": "acme-far", "external": {"api": "$JS.acme.API"}},
            ],
        }
        assert "error" not in await raw.api("STREAM.CREATE.acme-stream", config)
        group = {
            "jetray.group.key": "header:x-tenant-acme",
            "jetray.group.on_dead": "hold",
            "jetray.dead_letter": "dead-acme",
        }
        await js.add_stream(name="DEAD", subjects=["dead-acme"])
        await js.add_consumer(
            "acme-stream", durable_name="acme-group", metadata=group, filter_subject="acme.>"
        )
        await js.add_stream(name="acme-copy", sources=[StreamSource("acme-stream")])
        await reaches(js, "acme-stream", consumer_count=2, last_seq=1)
        odd = ["X-Tenant-acme", "acme", "a+acme", "Nats-acme", "Jetray-acme", "KV-Operation"]
        for _ in range(2):
            await js.publish("acme.a", b"acme", headers=dict.fromkeys(odd, "acme"))
        (first,) = await (await js.pull_subscribe_bind("acme-group", "acme-stream")).fetch(1, 30)
        await raw.request(first.reply, b"+TERM acme is broke")
        await online(server, "create", "acme-stream", a, "--account", "acmecorp", *login)
        for planted in b"acme-copy", b"acmecorp", b"acme is broke", b"acme-origin > >":
            assert planted in all_text(a)

        await local("edit", a, b, "--obfuscate")
        assert b"acme" not in all_text(b)

        await online(server, "restore", b, *login)
        shown = json.loads(await local("inspect", b))
        (name,) = [
            key for key, each in shown["consumers"].items() if each["state"].get("jetray_parked")
        ]
        keys = (await raw.request(f"$JETRAY.GROUP.KEYS.{shown['config']['name']}.{name}")).json()
        assert [(key["state"], key["depth"]) for key in keys["keys"]] == [("parked", 2)]


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        (b"Nats-TTL: 1h30m", True),
        (b"Nats-Schedule: 0 */5 * * jan mon-fri", True),
        (b"Nats-Schedule: @at 2030-01-02T03:04:05Z", True),
        (b"Nats-Schedule-Time-Zone: UTC", True),
        (b"KV-Operation: PURGE", True),
        (b"Nats-TTL: secret", False),
        (b"Nats-Schedule: secret", False),
        (b"Nats-Schedule-Time-Zone: secret", False),
        (b"Nats-Marker-Reason: secret", False),
    ],
)
def test_only_values_that_steer_a_server_escape_obfuscation(line, kept):
    masked = Obfuscator().headers(b"NATS/1.0\r\n%b\r\n\r\n" % line)
    assert (line in masked) == kept and line.partition(b":")[0] in masked


@pytest.mark.parametrize(
    "selection", [["--subject", "r.eu.>"], ["--to-seq", 1], ["--subject", "r.eu.>", "--obfuscate"]]
)
async def test_a_dropped_message_leaves_no_parked_key_or_reason(jetray_server, tmp_path, selection):
    a, b, raw = tmp_path / "a", tmp_path / "b", await jetray_server.raw()
    js = (await jetray_server.connect()).jetstream(timeout=30)
    await js.add_stream(name="S", subjects=["r.>"])
    group = {"jetray.group.key": "subject", "jetray.group.on_dead": "hold"}
    await js.add_consumer("S", durable_name="c", metadata=group)
    for subject in "r.eu.kept", "r.us.acme", "r.us.acme2":
        await js.publish(subject, subject.encode())
    for message in (await (await js.pull_subscribe_bind("c", "S")).fetch(3, 30))[:2]:
        await raw.request(message.reply, b"+TERM because of " + message.data)
    await online(jetray_server, "create", "S", a)
    assert b"because of r.us.acme" in all_text(a)
    await local("edit", a, b, *selection)
    assert b"acme" not in all_text(b)
    shown = json.loads(await local("inspect", b))
    (state,) = [each["state"] for each in shown["consumers"].values()]
    assert list(state["pending"]) == list(state["jetray_parked"]) == ["1"]
    assert shown["state"]["last_ts"] == shown["state"]["first_ts"]


def test_an_edit_that_selects_nothing_replaces_nothing(tmp_path):
    source, good = write_backup(tmp_path / "a", ROWS), write_backup(tmp_path / "b", ROWS)
    said = offline("edit", source, good, "--subject", "typo", "--force", fails=True)
    assert "none of 3 messages" in said and read_backup(good) == ROWS
    assert offline("cat", source, "--subject", "typo") == "selected none of 3 messages\n"


def test_a_header_to_drop_that_no_message_has_is_reported(tmp_path):
    source = write_backup(tmp_path / "a", [(1, 1, b"s.a", b"NATS/1.0\r\nToken: x\r\n\r\n", b"")])
    said = offline(
        "edit", source, tmp_path / "b", "--drop-header", "token", "--drop-header", "Tken"
    )
    assert said.endswith("1 of 1 message\nno selected message had the header Tken\n")
    assert "name" in offline("edit", source, tmp_path / "c", "--drop-header", "Token:", fails=True)


def test_an_edit_writes_no_message_that_could_not_be_read_back(tmp_path):
    source, header = write_backup(tmp_path / "a", ROWS), "A: " + "x" * 70_000
    assert "65535" in offline("edit", source, tmp_path / "b", "--set-header", header, fails=True)
    assert not (tmp_path / "b").exists()


def test_cat_loses_no_byte_that_is_not_text(tmp_path):
    block = b"NATS/1.0\r\nA: \xff\r\n\r\n"
    shown = json.loads(
        offline("cat", write_backup(tmp_path / "a", [(1, 1, b"s.\xfe", block, b"")]))
    )
    assert shown["subject_base64"] == b64encode(b"s.\xfe").decode()
    assert b64decode(shown["headers_base64"]) == block
