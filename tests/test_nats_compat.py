"""The private parts of nats-py that jetray relies on. A failure here means that nats-py changed."""

import asyncio
import inspect

import pytest
from nats.aio.client import Client
from nats.aio.msg import Msg

from jetray.nats_compat import LenientClient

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
