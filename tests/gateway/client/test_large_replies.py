"""What JetStream sends a client at once may be larger than `max_pending`."""

import base64
import json

import pytest

from jetray.link.limits import ENVELOPE_BYTES
from jetray.wire import api_call
from tests.cluster import Cluster
from tests.gateway.client.test_connections import never_reading
from tests.support.servers import Server
from tests.support.waiting import eventually

MB = 1 << 20


async def stream_of(server, count, size_bytes):
    client = await server.raw()
    await client.api("STREAM.CREATE.S", {"name": "S", "allow_direct": True})
    for _ in range(count):
        assert "error" not in (await client.request("S", bytes(size_bytes))).json()
    return client


def gateway_of(cluster):
    return cluster.actors(0, "gateway")[0].gateway


async def test_the_largest_message_can_be_got(tmp_path):
    async with (
        Cluster(tmp_path, 1, "gateway: {max_payload: 64MB}") as cluster,
        Server(cluster, is_jetray=True) as server,
    ):
        client = await stream_of(server, 1, 64 * MB)
        reply = await client.request("$JS.API.STREAM.MSG.GET.S", {"seq": 1})
        assert base64.b64decode(reply.json()["message"]["data"]) == bytes(64 * MB)


@pytest.mark.parametrize(
    ("subject", "body"),
    [("DIRECT.GET.S", {"seq": 1, "batch": 8}), ("CONSUMER.MSG.NEXT.S.C", {"batch": 8})],
)
@pytest.mark.parametrize(("allowance", "cut_off"), [("256MB", False), ("1MB", True)])
async def test_jetstream_has_an_allowance_on_top_of_max_pending(
    tmp_path, subject, body, allowance, cut_off
):
    config = f"gateway: {{max_payload: 2MB, max_pending: 2MB, max_jetstream_pending: {allowance}}}"
    async with Cluster(tmp_path, 1, config) as cluster, Server(cluster, is_jetray=True) as server:
        client, gateway = await stream_of(server, 8, 2 * MB), gateway_of(cluster)
        consumer = {"durable_name": "C", "ack_policy": "explicit"}
        await client.api("CONSUMER.CREATE.S.C", {"stream_name": "S", "config": consumer})
        with never_reading(server.port, b"inbox") as reader:
            request = json.dumps(body).encode()
            line = b"PUB $JS.API.%b inbox %d\r\n" % (subject.encode(), len(request))
            reader.sendall(line + request + b"\r\n")
            totals = gateway.clients.totals
            await eventually(lambda: totals.out_bytes >= 16 * MB or totals.slow_consumers)
            assert totals.slow_consumers == cut_off
            if not cut_off:  # the allowance is not for what other clients publish
                for _ in range(2):
                    await client.pub("inbox", bytes(2 * MB))
                await eventually(lambda: totals.slow_consumers == 1)


async def test_a_response_that_no_link_would_carry_is_an_error(jetray_server, monkeypatch):
    assert 64 * MB * 4 // 3 + MB < api_call.RESPONSE_BYTES < ENVELOPE_BYTES
    client = await stream_of(jetray_server, 1, 3000)
    monkeypatch.setattr(api_call, "RESPONSE_BYTES", 4000)
    error = (await client.api("STREAM.MSG.GET.S", {"seq": 1}))["error"]
    assert error["err_code"] == 10051 and "over the limit of 4000" in error["description"]
