"""Each target takes any bytes, and raises only if it has found a fault."""

import asyncio
import json
from contextlib import suppress
from functools import cache
from types import SimpleNamespace

from cramjam import snappy
from msgspec import msgpack
from msgspec.structs import asdict

from jetray.backup.edit.obfuscation import Obfuscator
from jetray.backup.format.archive import (
    ArchivedConsumer,
    ArchivedConsumerState,
    ParkedKey,
    PendingDelivery,
    SequencePair,
)
from jetray.backup.format.compression import BadBackup, compress, padding
from jetray.backup.format.loops import expand_s2
from jetray.config import config_file
from jetray.consumer.delivery.pull_request import parse_pull_request
from jetray.link import connection as link
from jetray.link import handshake
from jetray.link import limits as link_limits
from jetray.link.frames import encode_frame
from jetray.protocol import framing, headers, speedups
from jetray.protocol.api import consumer_api, stream_api
from jetray.protocol.api.errors import ApiError
from jetray.protocol.publish_headers import match_nats_headers
from jetray.wire.envelope import Address, Channel, Envelope
from tests.backup.samples import archive, rows_of
from tests.gateway.rig import Rig
from tests.protocol.test_framing import no_fast_path, parse

ADDRESS = Address("n1", "gateway")
CREDENTIALS = handshake.Credentials("cluster", "secret")
USERS = """
accounts:
  A:
    users:
      free: {token: the-token-that-no-input-holds}
      guest:
        anonymous: true
        permissions:
          publish: {allow: [a.>, $JS.>], deny: [a.shut]}
          subscribe: {deny: [a.secret]}
          responses: {max: 1}
"""


class RecordingTransport:
    """A transport that keeps what is written."""

    def __init__(self):
        self.written = b""

    def write(self, data):
        self.written += data

    def get_extra_info(self, name):
        return SimpleNamespace(family=link.socket.AF_UNIX) if name == "socket" else None

    def __getattr__(self, name):
        return lambda: 0


@cache
def _loop():
    return asyncio.new_event_loop()


def in_loop(target):
    return lambda data: _loop().run_until_complete(target(data))


def parser(data):
    """Every fast path, and a cut between reads, gives what the plain parser does."""
    expected, cut = parse([data], no_fast_path), len(data) // 2
    for fast_path in (speedups.walk_publishes, framing.match_publishes):
        assert parse([data], fast_path) == parse([data[:cut], data[cut:]], fast_path) == expected
    headers.parse(data), headers.status_of(data), headers.without(data, bytes.islower)
    assert speedups.walk_nats_headers(data) == match_nats_headers(data)


@cache
def _auth_config():
    return config_file.parse(USERS).auth


@in_loop
async def client(data):
    """A guest with limited permissions gets nothing past them, and leaves nothing behind."""
    async with Rig(config=asdict(_auth_config()), listening=False) as rig:
        await _try_as_guest(rig, data)


async def _try_as_guest(rig, data):
    (gateway,), to_other, to_guest = rig.running, rig.in_memory(), rig.in_memory()
    other, guest = to_other.connection, to_guest.connection
    await to_other.send(b'CONNECT {"auth_token":"the-token-that-no-input-holds"}\r\n')
    await to_other.send(b"SUB a.shut 1\r\nSUB b 2\r\n")
    await to_guest.send(data)
    assert b"MSG " not in to_other.written
    before = to_guest.written
    await to_other.send(b"PUB a.secret 0\r\n\r\n")
    assert to_guest.written == before
    other.on_closed(), guest.on_closed()
    while gateway.status().subscriptions:
        await asyncio.sleep(0)
    assert b"a" not in other.session.subscriptions.sublist.root.literals


def stream_config(data):
    """What is accepted can be stored and shown, and is accepted again."""
    for decode in (stream_api.decode_create, stream_api.decode_update):
        try:
            accepted = decode("S", data)
        except ApiError:
            continue
        assert msgpack.decode(msgpack.encode(accepted), type=type(accepted)) == accepted
        json.dumps(stream_api.config_json(accepted), default=repr)
        with suppress(ApiError):
            stream_api.validated_update(_stream(), accepted)


@cache
def _stream():
    return stream_api.decode_create("S", b'{"name":"S","subjects":["s.>"]}')


def consumer_config(data):
    try:
        accepted = consumer_api.validated_config(
            consumer_api.decode_create(["S"], data, False), _stream()
        )
    except ApiError:
        return
    assert msgpack.decode(msgpack.encode(accepted), type=type(accepted)) == accepted
    consumer_api.config_json(accepted)


def pull(data):
    request = parse_pull_request(data, consumer_api.ConsumerConfig())
    if isinstance(request, bytes):
        assert request.count(b"\r\n") == 2, "a status is one line"


class LinkOwner:
    actor, credentials, limits = ADDRESS, CREDENTIALS, link_limits.Limits()

    def __init__(self):
        self.events = []

    def generation_for(self, actor):
        return 0

    def on_established(self, connection):
        self.events.append("established")

    def on_received(self, envelopes):
        self.events.append("received")

    def on_lost(self, connection, error):
        pass


@in_loop
async def link_frames(data):
    """Without the secret nothing is delivered, whichever side dialled; with it, nothing breaks."""
    for urgent, trusted in ((None, False), (True, False), (None, True)):
        owner = LinkOwner()
        connection = link.LinkConnection(owner, urgent)
        connection.connection_made(RecordingTransport())
        connection.is_established = trusted
        connection.data_received(data[: len(data) // 2])
        connection.data_received(data[len(data) // 2 :])
        connection.abort()
        assert trusted or not owner.events


def backup(data):
    """As a file, as what sound blocks hold, and as one S2 block. What is read can be written."""
    for file in (data, compress(data)):
        try:
            rows = rows_of(file, 97)
        except BadBackup:
            continue
        assert rows_of(archive(rows)) == rows == rows_of(file)
        for row in rows:
            assert Obfuscator().headers(row[3]).count(b"\n") == row[3].count(b"\n")
    with suppress(ValueError):
        assert len(expand_s2(data, 1, size := data[0] if data else 0)) == size


def _json(*bodies):
    return [json.dumps(body).encode() for body in bodies]


def _framed(body):
    return len(body).to_bytes(4) + body


_PUBLISHES = b"PUB a.b 1\r\nx\r\nHPUB a.c r 12 13\r\nNATS/1.0\r\n\r\nx\r\n"
_CONNECT = b'CONNECT {"verbose":false,"headers":true,"no_responders":true,"protocol":1}\r\n'
_CALL = b'{"subjects":["a.*"],"republish":{"dest":"a.$1"},"config":{"deliver_subject":"a.b"}}'
_GREETING = handshake.encode(handshake.Greeting("cluster", ADDRESS, False, 0, bytes(16)))
_TRANSFORM = {"src": "s.*.*", "dest": "t.{{partition(3,1)}}.{{split(2,-)}}.$1"}
_STATE = ArchivedConsumerState(
    SequencePair(2, 9),
    SequencePair(),
    {9: PendingDelivery(2, 1)},
    {9: 1},
    {9: ParkedKey(b"k", b"why")},
)
_BACKUP = archive(
    [(1, 1, b"s.a", b"NATS/1.0\r\nA: b\r\n\r\n", b"x" * 40), (9, 2, b"s.b", b"", b"")],
    {"c": ArchivedConsumer({"name": "c"}, _STATE)},
)
_TIME = "2030-01-02T03:04:05.678+01:00"

# Each target, and the inputs that it starts from.
TARGETS = {
    "parser": (parser, [_PUBLISHES + b"sub a q 1\nUNSUB 1 2\r\nPING\r\nCONNECT {}\r\n"]),
    "client": (
        client,
        [
            _CONNECT + b"SUB a.* 1\r\nSUB > q 2\r\nUNSUB 1 1\r\n" + _PUBLISHES + b"PING\r\n",
            b"CONNECT {}\r\nSUB a.x 1\r\nPUB a.x b 0\r\n\r\nPUB b 0\r\n\r\nPUB a.shut 0\r\n\r\n",
            _CONNECT + b"PUB $JS.API.STREAM.CREATE.S _INBOX.1 %d\r\n%b\r\n" % (len(_CALL), _CALL),
            b'CONNECT {"user":"free","pass":"x","nkey":"UAAAA","sig":"AAAA"}\r\n',
        ],
    ),
    "stream_config": (
        stream_config,
        _json(
            {"name": "S", "subjects": ["s.>"], "max_age": 10**10, "duplicate_window": 10**9},
            {"name": "S", "retention": "workqueue", "discard": "new", "max_msgs_per_subject": 1},
            {"name": "S", "subjects": ["s.*.*"], "republish": _TRANSFORM, "metadata": {"a": "b"}},
            {"name": "S", "mirror": {"name": "O", "opt_start_time": _TIME}, "first_seq": 0},
            {"name": "S", "sources": [{"name": "O", "subject_transforms": [_TRANSFORM]}]},
            {"name": "S", "placement": {"tags": ["a"]}, "consumer_limits": {"max_ack_pending": 9}},
        ),
    ),
    "consumer_config": (
        consumer_config,
        _json(
            *(
                {"stream_name": "S", "config": each}
                for each in (
                    {"ack_policy": "explicit", "backoff": [10**9, 10**10], "max_deliver": 5},
                    {"deliver_subject": "d", "flow_control": True, "idle_heartbeat": 10**9},
                    {"deliver_policy": "by_start_time", "opt_start_time": _TIME},
                    {"filter_subjects": ["s.a", "s.*.b"], "sample_freq": "50%", "name": "C"},
                    {"ack_policy": "explicit", "metadata": {"jetray.group.key": "tokens:2,3"}},
                    {"priority_groups": ["g"], "priority_policy": "overflow", "pause_until": _TIME},
                )
            )
        ),
    ),
    "pull": (pull, [b"10", *_json({"batch": 5, "expires": 10**10, "idle_heartbeat": 10**9})]),
    "backup": (
        backup,
        [_BACKUP + padding(6), bytes(snappy.decompress(_BACKUP)), b"\x16\x08abc\x01\x03\x15\0\x07"],
    ),
    "link_frames": (
        link_frames,
        [
            _framed(_GREETING) + _framed(bytes(32)),
            _framed(bytes(32) + _GREETING),
            bytes(encode_frame([Envelope(ADDRESS, ADDRESS, Channel.RAFT, b"data")] * 2)),
        ],
    ),
}
