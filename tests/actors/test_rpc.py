"""Requests between actors."""

import asyncio

from jetray.actors import control
from jetray.actors.rpc import RpcClient
from jetray.wire.envelope import Address

ONE, OTHER = Address("n1", "A1"), Address("n2", "A2")


class RecordingTransport:
    actor = Address("n0", "N0")

    def __init__(self):
        self.sent = []

    def send(self, envelope):
        self.sent.append(envelope)


async def start(work):
    task = asyncio.create_task(work)
    await asyncio.sleep(0)
    return task


async def test_a_broken_link_ends_only_the_requests_that_were_sent_over_it():
    rpc = RpcClient(transport := RecordingTransport())
    lost = await start(rpc.request(ONE, control.StatusRequest, str, 60))
    kept = await start(rpc.request(OTHER, control.StatusRequest, str, 60))
    rpc.on_link_down(ONE)
    for envelope in transport.sent:
        rpc.on_response(control.decode(envelope).id, "response")
    assert [await lost, await kept] == [None, "response"]


async def test_a_request_gives_none_on_a_timeout_or_a_response_of_another_type():
    rpc = RpcClient(transport := RecordingTransport())
    assert await rpc.request(ONE, control.StatusRequest, str, 0) is None
    wrong = await start(rpc.request(ONE, control.StatusRequest, control.ReloadResult, 60))
    rpc.on_response(control.decode(transport.sent[-1]).id, "text")
    assert await wrong is None


async def test_a_response_to_a_cancelled_request_is_dropped():
    rpc = RpcClient(transport := RecordingTransport())
    (await start(rpc.request(ONE, control.StatusRequest, str, 60))).cancel()
    rpc.on_response(control.decode(transport.sent[0]).id, "late")


async def test_a_request_to_meta_waits_for_its_leader():
    rpc = RpcClient(transport := RecordingTransport())
    task = await start(rpc.request_meta([ONE, OTHER], "CLUSTER.INFO", b""))
    assert [envelope.to for envelope in transport.sent] == [ONE, OTHER]
    rpc.on_response(1, None)  # from a follower
    rpc.on_link_down(ONE)
    rpc.on_response(1, b"{}")
    assert await task == "{}"
