"""The private parts of nats-py that jetray relies on. A failure here means that nats-py changed."""

import asyncio
import inspect

import pytest
from nats.aio.client import Client
from nats.aio.msg import Msg

from jetray.nats_compat import BulkClient, LenientClient, receive_raw

OVERRIDDEN = {
    "_process_msg": ["self", "sid", "subject", "reply", "data", "headers"],
    "_process_headers": ["self", "headers"],
    "_build_message": ["self", "sid", "subject", "reply", "data", "headers"],
}


class WholeBlock(LenientClient):
    def decode_headers(self, block):
        return {"block": block.decode("latin-1")}


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_an_overridden_method_still_has_its_signature(name):
    theirs, ours = getattr(Client, name), getattr(LenientClient, name)
    for method in theirs, ours:
        assert list(inspect.signature(method).parameters) == OVERRIDDEN[name]
    assert inspect.iscoroutinefunction(theirs) == inspect.iscoroutinefunction(ours)


def test_every_override_is_named_here():
    assert {name for name in vars(LenientClient) if name in vars(Client) and "__" not in name} == {
        *OVERRIDDEN
    }


def test_a_message_is_still_built_from_its_client_and_sid():
    parameters = list(inspect.signature(Msg).parameters)
    assert parameters[:5] == ["_client", "subject", "reply", "data", "headers"]
    assert "_sid" in parameters


async def test_the_parser_still_calls_both_overrides():
    client = WholeBlock()
    client._status = Client.CONNECTED
    client._flush_pending = lambda *_, **__: asyncio.sleep(0)  # it has no socket
    subscription = await client.subscribe("a.*")
    block = b"NATS/1.0\r\nA: \xff\r\nA: 2\r\n\r\n"
    await client._process_msg(1, b"a.\xff", b"reply", b"data", block)
    message = await subscription.next_msg(1)
    assert message.subject.encode(errors="surrogateescape") == b"a.\xff"
    assert (message.sid, message.reply, message.data) == (1, "reply", b"data")
    assert message.headers == {"block": block.decode("latin-1")}


async def test_a_direct_subscription_gets_its_own_messages_and_survives_an_error():
    client, received, errors = WholeBlock(), [], []
    client._status = Client.CONNECTED
    client._flush_pending = lambda *_, **__: asyncio.sleep(0)
    client._error_cb = lambda error: asyncio.sleep(0, errors.append(error))
    queued = await client.subscribe("a")
    await client.subscribe_directly("b", lambda *message: received.append(message) or 1 / 0)
    await client._ps.parse(b"MSG b 2 0\r\n\r\nMSG a 1 0\r\n\r\nHMSG b 2 r 1 2\r\nhd\r\n")
    assert received == [("b", "", b"", {}), ("b", "r", b"d", {"block": "h"})]
    assert (len(errors), queued.pending_msgs) == (2, 1)


async def test_a_raw_subscription_of_a_stock_client_gets_any_bytes_and_survives_an_error():
    client, received, errors = Client(), [], []
    client._status = Client.CONNECTED
    client._flush_pending = lambda *_, **__: asyncio.sleep(0)
    client._error_cb = lambda error: asyncio.sleep(0, errors.append(error))
    queued, raw = await client.subscribe("a"), await client.subscribe("b")
    receive_raw(client, raw, lambda *message: received.append(message) or 1 / 0)
    await client._ps.parse(b"MSG \xff 2 0\r\n\r\nMSG a 1 0\r\n\r\nHMSG b 2 r 1 2\r\nhd\r\n")
    assert received == [(b"\xff", b"", b"", b""), (b"b", b"r", b"d", b"h")]
    assert (len(errors), queued.pending_msgs) == (2, 1)


@pytest.mark.parametrize("read_bytes", [1, 7, 1000])
async def test_a_bulk_client_gets_the_messages_and_nats_py_the_other_lines(read_bytes):
    taken, sent = [], []

    def take(data, at):
        while data.startswith(b"MSG a 1 6\r\n", at):
            if len(data) < at + 19:
                return at, at + 19
            taken.append(data[at + 11 : at + 17])
            at += 19
        return at, 0

    client = BulkClient(take, lambda: None)
    client._process_ping = lambda: asyncio.sleep(0, sent.append("pong"))
    data = b"PING\r\nMSG a 1 6\r\nPING\r\n\r\n+OK\r\nMSG a 1 6\r\nsecond\r\nPING\r\n"
    for at in range(0, len(data), read_bytes):
        await client._ps.parse(data[at : at + read_bytes])
    assert (taken, sent) == ([b"PING\r\n", b"second"], ["pong", "pong"])


async def test_a_bulk_client_writes_to_its_socket_and_hears_of_its_loss_and_its_end(nats_server):
    lines, events = asyncio.Queue(), []

    def take(data, at):
        if not data.startswith(b"MSG", at):
            return at, 0
        lines.put_nowait(data[at:])
        return len(data), 0

    client = BulkClient(take, lambda: events.append("lost"))
    await client.connect(nats_server.url)
    client.when_closed(lambda: asyncio.sleep(0, events.append("closed")))
    events.clear()
    client.write_frames(b"SUB a 9\r\nPUB a 0\r\n\r\n")
    assert await lines.get() == b"MSG a 9 0\r\n\r\n"
    await client.force_reconnect()
    await client.close()
    assert events == ["lost", "closed"]
