"""What a gateway makes of a `+COMMIT` for a group with state."""

import json
from base64 import b64encode

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from jetray.meta.catalog.catalog import FORMAT, Asset, CatalogUpdate
from jetray.protocol.api import commit_api
from jetray.protocol.api.stream_api import decode_create
from jetray.wire.gateway import BoundCommit, BoundOutputs, Replies, decode_bound_commit
from jetray.wire.stream_spec import StreamSpec, encode_spec
from tests.gateway.auth.test_authentication import rig_of
from tests.gateway.rig import ACCOUNT
from tests.replica.harness import assignment

ACK = "$JS.ACK.IN.G.IN.G.1.1.1.1.0.fence"
RULES = {"publish": {"allow": ["$JS.ACK.>", "out.>", "old.>"], "deny": ["out.secret"]}}
USERS = {"free": {"token": "free"}, "limited": {"token": "limited", "permissions": RULES}}
MAPPINGS = [{"src": "old.*", "dest": "out.$1"}, {"src": "o.*", "dest": "out.$1"}]
CONFIG = {"accounts": {ACCOUNT: {"users": USERS, "mappings": MAPPINGS}}}


class Commits:
    """A gateway whose catalog has the streams IN and OUT, and the leader of IN's group G."""

    def __init__(self, rig):
        self.rig, self.catalog = rig, rig.apis[0].context.catalog
        self.add_stream("IN")
        self.add_stream("OUT")
        self.group = self.add_group("IN")

    def add_stream(self, name, account=ACCOUNT, **fields):
        body = json.dumps({"name": name, "subjects": [f"{name.lower()}.>"], **fields}).encode()
        spec = encode_spec(StreamSpec(account, decode_create(name, body), 0))
        asset = Asset.new(assignment(f"id-{name}", "stream", spec))
        assets, revision = [replace(asset, account=account, name=name)], self.catalog.revision
        self.catalog.apply(CatalogUpdate(FORMAT, revision, revision + 1, assets=assets))

    def add_group(self, stream, *targets):
        group = self.rig.consumer(stream, "G")
        group.leader_claim = replace(group.leader_claim, has_state=True, targets=targets)
        group.claim()
        return group

    async def bind(self, body, token="free"):
        client = await self.rig.raw(auth_token=token)
        text = body if isinstance(body, bytes) else b" " + json.dumps(body).encode()
        await client.pub(ACK, b"+COMMIT" + text)
        return await self.next()

    async def next(self):
        (payload,) = (await self.group.next()).payloads
        return decode_bound_commit(payload.removeprefix(b"+COMMIT"))

    async def refusal(self, subject, token="free", **fields):
        return (await self.bind({"outputs": [{"subject": subject, **fields}]}, token)).refusal


@pytest.fixture
async def commits():
    async with rig_of(json.dumps(CONFIG)) as rig:
        yield Commits(rig)


async def test_outputs_are_mapped_and_bound_to_streams_that_need_have_no_leader(commits):
    outputs = [
        {"subject": "out.a", "data": "MQ==", "headers": {"Trace": "é"}},
        {"subject": "in.b"},
        {"subject": "old.c"},
    ]
    bound = await commits.bind({"state": "", "ttl": 5, "count": 2, "delay": 7, "outputs": outputs})
    block = "NATS/1.0\r\nTrace: é\r\n\r\n".encode()
    targets = [
        BoundOutputs("OUT", "id-OUT", [b"out.a", b"out.c"], [block, b""], [b"1", b""]),
        BoundOutputs("IN", "id-IN", [b"in.b"], [b""], [b""]),
    ]
    assert bound == BoundCommit(2, 7, True, b"", 5, targets)


@pytest.mark.parametrize(("body", "writes"), [(b"", False), ({}, False), ({"state": None}, True)])
async def test_an_absent_state_is_kept_and_a_null_one_deleted(commits, body, writes):
    bound = await commits.bind(body)
    assert (bound.changes_value, bound.value, bound.refusal) == (writes, None, "")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b" {", "not valid"),
        (b' {"outputs":[{"subject":"\xff"}]}', "not valid"),
        (b' {"outputs":[{"subject":"out.\\ud800"}]}', "not valid"),
        (msgpack.encode(BoundCommit(1, 0, True, b"forged", 0, [])), "not valid"),
        ({"sate": ""}, "unknown field `sate`"),
        ({"state": "not base64"}, "base64"),
        ({"count": 0}, "count"),
        ({"ttl": 1}, "a ttl needs a new value"),
        ({"state": b64encode(bytes(commit_api.VALUE_BYTES + 1)).decode()}, "the value has"),
        ({"outputs": [{"subject": "out.a"}] * (commit_api.MAX_OUTPUTS + 1)}, "outputs at most"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_commit_is_refused_with_its_cause(commits, body, cause):
    bound = await commits.bind(body)
    assert cause in bound.refusal
    assert (bound.changes_value, bound.targets) == (False, [])


@pytest.mark.parametrize(
    ("subject", "headers", "cause"),
    [
        ("out.*", {}, "not a subject"),
        ("out.a b", {}, "not a subject"),
        ("out." + "a" * commit_api.SUBJECT_BYTES, {}, "not a subject"),
        ("o." + "a" * (commit_api.SUBJECT_BYTES - 2), {}, "a mapping makes"),
        ("$JS.API.STREAM.DELETE.OUT", {}, "no stream stores"),
        ("out.a", {"Nats-Rollup": "all"}, "no Nats-* header"),
        ("out.a", {"nats-msg-id": "1"}, "no Nats-* header"),
        ("out.a", {" Nats-Rollup": "all"}, "not the name of a header"),
        ("out.a", {"A": "b\r\nNats-Rollup: all"}, "line break"),
        ("out.a", {"A": "b" * 70_000}, "headers have over"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_output_is_refused(commits, subject, headers, cause):
    assert cause in await commits.refusal(subject, headers=headers)


async def test_an_output_needs_the_permission_that_a_publish_does(commits):
    assert await commits.refusal("out.a", "limited") == ""
    for subject in ("out.secret", "in.a"):
        assert (
            await commits.refusal(subject, "limited") == f"the user may not publish to '{subject}'"
        )


async def test_an_output_stays_in_its_account(commits):
    commits.add_stream("THEIRS", account="OTHER")
    assert "no stream stores" in await commits.refusal("theirs.a")


async def test_a_message_that_the_server_sends_cannot_commit(commits):
    commits.group.answer(Replies(ACCOUNT, [ACK.encode()], [b'+COMMIT {"state":""}']))
    assert "only a client" in (await commits.next()).refusal


async def test_a_streams_update_is_followed(commits):
    assert await commits.refusal("out.a", data="MTIz") == ""
    commits.add_stream("OUT", max_msg_size=2)
    assert "max_msg_size" in await commits.refusal("out.a", data="MTIz")
    commits.add_stream("OUT", allow_msg_counter=True)
    assert "holds counters" in await commits.refusal("out.a")
    commits.add_stream("OUT", subjects=["moved"])
    assert "no stream stores" in await commits.refusal("out.a")


async def test_a_stream_that_the_catalog_has_yet_to_list_is_tried_again(commits):
    commits.rig.stream("NEW", "new")
    bound = await commits.bind({"outputs": [{"subject": "new"}]})
    assert (bound.refusal, "too new" in bound.obstacle) == ("", True)


async def test_a_cycle_is_refused_only_through_discard_new(commits):
    commits.add_stream("NEXT", discard="new")
    commits.add_group("OUT", "NEXT")
    assert await commits.refusal("out.a") == await commits.refusal("in.a") == ""
    commits.add_group("NEXT", "IN")
    assert "cycle through stream NEXT" in await commits.refusal("out.a")
    assert await commits.refusal("in.a") == ""
    commits.add_group("NEXT")
    assert await commits.refusal("out.a") == ""
    commits.add_stream("IN", discard="new", sources=[{"name": "OUT"}])
    for subject in ("in.a", "out.a"):
        assert "cycle through stream IN" in await commits.refusal(subject)
