import asyncio
import ssl
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from jetray.link import connection, frames, handshake, tls
from jetray.link.directory import ActorRecord, Directory, DirectoryUpdate, Endpoint, NodeRecord
from jetray.link.handshake import Credentials, LinkError
from jetray.link.limits import ENVELOPE_BYTES, Limits
from jetray.link.transport import LinkTransport
from jetray.wire.envelope import Address, Channel, Envelope
from tests.support.waiting import eventually

CREDENTIALS = Credentials("cluster", "a secret that must not travel")


class Actor:
    """An actor that records all that its transport gives it."""

    def __init__(self, node, name, credentials=CREDENTIALS, **limits):
        self.address = Address(node, name)
        self.transport = LinkTransport(self.address, credentials, self, Limits(**limits))
        self.got = []
        self.links = []
        self.turns = []  # how many envelopes it had at each flush

    def deliver(self, envelope):
        self.got.append(envelope.data)

    def on_link_changed(self, actor, up):
        self.links.append((actor.mailbox, up))

    def on_directory_changed(self):
        pass

    def flush(self):
        self.turns.append(len(self.got))

    def learn(self, other, endpoint=None, **mailboxes):
        name = other.address.mailbox
        record = ActorRecord(name, "stream", 0, endpoint or other.transport.endpoint)
        self.transport.update_directory(
            DirectoryUpdate(NodeRecord(other.address.node, "n"), {name: record}, mailboxes)
        )

    def send(self, to, data, urgent=False):
        to = to.address if isinstance(to, Actor) else to
        self.transport.send(Envelope(to, self.address, Channel.MACHINE, data), urgent)


class Tap:
    """A TCP relay to an actor, whose connections can be stalled or cut."""

    def __init__(self, actor):
        self.seen = bytearray()
        self.pairs = []
        self._port = actor.transport.endpoint.port
        self._tasks = []

    async def start(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.endpoint = Endpoint("127.0.0.1", self._server.sockets[0].getsockname()[1])

    async def _relay(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self.pairs.append((writer, far_writer))
        for source, sink in (reader, far_writer), (far_reader, writer):
            self._tasks.append(asyncio.create_task(self._copy(source, sink)))

    async def _copy(self, reader, writer):
        while data := await reader.read(1 << 16):
            self.seen += data
            writer.write(data)

    def close(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        for pair in self.pairs:
            for writer in pair:
                writer.transport.abort()


@pytest.fixture
async def make():
    opened = []
    with tempfile.TemporaryDirectory() as run:

        async def make(node, name=None, **options):
            if isinstance(node, Actor):
                opened.append(tap := Tap(node))
                await tap.start()
                return tap
            actor = Actor(node, name, **options)
            opened.append(actor.transport)
            await actor.transport.listen("127.0.0.1", 0, str(Path(run, name)))
            return actor

        yield make
        for each in opened:
            each.close()


@pytest.mark.parametrize("node", ["same", "other"])
async def test_a_turns_envelopes_arrive_together_and_in_order(make, node):
    a, b = await make("same", "a"), await make(node, "b")
    # Only the right kind of socket is there to dial.
    endpoint = b.transport.endpoint
    a.learn(
        b,
        Endpoint(path=endpoint.path) if node == "same" else Endpoint(endpoint.host, endpoint.port),
    )
    sent = [b"%d" % n for n in range(500)]
    for data in sent:
        a.send(b, data)
    await eventually(lambda: b.turns and b.turns[-1])
    assert b.got == sent
    assert set(b.turns) <= {0, 500}
    assert a.links == [("b", True)]


async def test_both_sides_may_dial_at_once(make):
    a, b = await make("1", "a"), await make("2", "b")
    a.learn(b)
    b.learn(a)
    sent = [b"%d" % n for n in range(200)]
    for data in sent:
        a.send(b, data)
        b.send(a, data)
        await asyncio.sleep(0)
    await eventually(lambda: len(a.got) == len(b.got) == 200)
    assert a.got == b.got == sent
    assert (a.links, b.links) == ([("b", True)], [("a", True)])


async def test_an_actor_that_is_not_in_the_directory_can_be_answered_on_both_lanes(make):
    a, b = await make("1", "a"), await make("2", "b")
    assert await a.transport.connect(Endpoint("127.0.0.1", b.transport.endpoint.port)) == b.address
    await eventually(lambda: b.links)
    b.send(a, b"plain")
    b.send(a, b"urgent", urgent=True)
    await eventually(lambda: sorted(a.got) == [b"plain", b"urgent"])


async def test_own_mailboxes_get_their_envelopes_later_and_without_a_socket(make):
    a = await make("1", "a")
    a.learn(a, Endpoint(), group="a")
    a.send(Address("1", "group/child"), b"x")
    assert a.got == []
    await eventually(lambda: a.got == [b"x"])
    assert a.links == []


async def test_envelopes_wait_for_the_directory_but_not_for_ever(make):
    a, b = await make("1", "a", hold_s=0.001), await make("2", "b")
    a.send(Address("2", "group"), b"too early")
    await eventually(lambda: not a.transport._unroutable._buckets)
    a.send(Address("2", "group"), b"early")
    a.learn(b, group="b")
    a.send(Address("2", "group"), b"on time")
    await eventually(lambda: len(b.got) == 2)
    assert b.got == [b"early", b"on time"]


async def test_the_largest_message_passes_and_more_is_refused(make):
    a, b = await make("1", "a"), await make("2", "b")
    a.learn(b)
    data = b"x" * (70 << 20)
    a.send(b, data)
    await eventually(lambda: b.got)
    assert b.got == [data]
    with pytest.raises(ValueError, match="over the limit"):
        a.send(b, bytes(ENVELOPE_BYTES + 1))


async def test_urgent_envelopes_pass_a_stalled_lane_whose_overflow_breaks_the_link(make):
    a, b = await make("1", "a", queue_bytes=32 << 20), await make("2", "b")
    tap = await make(b)
    a.learn(b, tap.endpoint)
    a.send(b, b"first")
    await eventually(lambda: b.got)
    tap.pairs[0][0].transport.pause_reading()
    a.send(b, bytes(16 << 20))
    a.send(b, b"vote", urgent=True)
    await eventually(lambda: b.got == [b"first", b"vote"])
    a.send(b, bytes(32 << 20))
    await eventually(lambda: a.links == [("b", True), ("b", False), ("b", True)])
    a.send(b, b"again")
    await eventually(lambda: b.got == [b"first", b"vote", b"again"])


async def test_a_side_that_missed_a_break_learns_of_it_before_newer_envelopes(make):
    a, b = await make("1", "a"), await make("2", "b")
    tap = await make(b)
    a.learn(b, tap.endpoint)
    a.send(b, b"old")
    await eventually(lambda: b.got)
    near, far = tap.pairs[0]
    near.transport.abort()
    await eventually(lambda: b.links == [("a", True), ("a", False), ("a", True)])
    far.write(frames.encode_frame([Envelope(b.address, a.address, Channel.MACHINE, b"overtaken")]))
    a.send(b, b"new")
    await eventually(lambda: b"new" in b.got)
    assert b.got == [b"old", b"new"]


async def test_a_death_is_noticed_without_traffic_and_its_successor_is_not_taken_for_it(make):
    a, b, c = await make("1", "a"), await make("2", "b"), await make("2", "c")
    a.learn(b)
    a.send(b, b"x")
    await eventually(lambda: b.got)
    b.transport.close()
    await eventually(lambda: ("b", False) in a.links)
    a.learn(b, c.transport.endpoint)
    a.send(b, b"for b")
    downs = len(a.links)
    await eventually(lambda: len(a.links) > downs + 1)
    assert c.got == c.links == []
    assert not a.transport.is_up(b.address)


async def test_the_secret_does_not_travel_and_a_recording_opens_nothing(make):
    a, b = await make("1", "a"), await make("2", "b")
    tap = await make(b)
    a.learn(b, tap.endpoint)
    a.send(b, b"once")
    await eventually(lambda: b.got)
    assert CREDENTIALS.secret.encode() not in tap.seen
    frames, rest = [], bytes(tap.seen)
    while rest:
        end = 4 + int.from_bytes(rest[:4])
        frames.append(rest[:end])
        rest = rest[end:]
    greeting, _, proof, envelopes = frames
    reader, writer = await asyncio.open_connection("127.0.0.1", b.transport.endpoint.port)
    writer.write(greeting + proof + envelopes)
    await reader.read()
    writer.close()
    assert b.got == [b"once"]


@pytest.mark.parametrize(
    "credentials", [Credentials("cluster", "guess"), Credentials("other", CREDENTIALS.secret)]
)
async def test_a_peer_with_other_credentials_gets_no_link(make, credentials):
    a, b = await make("1", "a", credentials=credentials), await make("2", "b")
    with pytest.raises(ConnectionError):
        await a.transport.connect(b.transport.endpoint)
    assert a.links == b.links == []


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\x09jetray\0\1\xc1", b""])
async def test_noise_and_silence_end_only_their_own_connection(make, data):
    b = await make("2", "b", dial_s=0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", b.transport.endpoint.port)
    writer.write(data)
    assert await reader.read() == b""
    writer.close()
    assert b.links == []


async def test_tls_hides_envelopes_and_admits_only_the_clusters_certificate(make):
    ours, theirs = (replace(CREDENTIALS, certificate=tls.new_certificate("c")) for _ in range(2))
    a, b = await make("1", "a", credentials=ours), await make("2", "b", credentials=ours)
    tap = await make(b)
    a.learn(b, tap.endpoint)
    data = b"a private matter" * 100_000
    a.send(b, data)
    await eventually(lambda: b.got == [data])
    assert b"private" not in tap.seen

    endpoint = Endpoint("127.0.0.1", b.transport.endpoint.port)
    plain, other = await make("3", "c"), await make("3", "d", credentials=theirs)
    credulous = await make("3", "e", credentials=theirs)
    credulous.transport._dial_tls["ssl"].verify_mode = ssl.CERT_NONE
    for stranger in plain, other, credulous:
        with pytest.raises(OSError):
            await stranger.transport.connect(endpoint)
    assert b.links == [("a", True)]


def test_another_version_is_named():
    with pytest.raises(LinkError, match="link version 7"):
        handshake.decode(b"jetray\0\7", CREDENTIALS)


@given(st.lists(st.binary(max_size=20), max_size=6), st.lists(st.integers(1, 60)))
def test_frames_may_be_cut_anywhere(payloads, cuts):
    class Owner(list):
        on_received = list.extend

    envelopes = [Envelope(Address("n", "a"), Address("n", "b"), Channel.RAFT, p) for p in payloads]
    data = b"".join(frames.encode_frame([envelope]) for envelope in envelopes)
    reader = connection.LinkConnection(owner := Owner())
    reader.is_established = True
    for size in [*cuts, len(data)]:
        reader.data_received(data[:size])
        data = data[size:]
    assert owner == envelopes


def test_the_directory_follows_a_nodes_incarnations():
    def part(incarnation, actor, mailbox):
        record = ActorRecord(actor, "gateway", 0, Endpoint())
        return DirectoryUpdate(
            NodeRecord("1", "n1", incarnation), {actor: record}, {mailbox: actor}, complete=True
        )

    directory = Directory()
    directory.apply(part(1, "a", "x"))
    assert directory.apply(part(2, "b", "y")) == [Address("1", "a")]
    assert directory.apply(part(1, "a", "x")) == []
    assert directory.locate(Address("1", "x")) is None
    assert directory.locate(Address("1", "y/child")) == Address("1", "b")
    assert (directory.nodes_of("x"), directory.nodes_of("y")) == ([], ["1"])
    assert directory.gateways == [Address("1", "b")]
    assert directory.remove_node("1") == [Address("1", "b")]
    assert (directory.gateways, directory.nodes_of("y")) == ([], [])
