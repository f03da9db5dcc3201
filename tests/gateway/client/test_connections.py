import asyncio
import json
import socket
from contextlib import closing
from itertools import product

import nats
import pytest
import uvloop

from jetray.gateway.gateway import _parse_advertised
from jetray.gateway.limits import OPERATION_COST, TURN_DELIVERIES, TURN_SUBSCRIPTIONS
from tests.gateway.rig import Rig
from tests.support.waiting import TIMEOUT_S, eventually


async def next_info(client):
    while not (line := await client.line()).startswith(b"INFO "):
        pass
    return json.loads(line[5:])


def never_reading(port, subject):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", port))
    client.sendall(b"SUB %b 1\r\n" % subject)
    return client


async def test_a_stock_client_makes_requests_with_a_token():
    async with Rig(token="s3cret") as rig:
        client = await rig.connect(token="s3cret")

        async def echo(message):
            await client.publish(message.reply, message.data, headers=message.headers)

        await client.subscribe("echo", "workers", echo)
        reply = await client.request("echo", b"hi", 10, headers={"A": "b"})
        assert (reply.data, reply.headers) == (b"hi", {"A": "b"})
        with pytest.raises(nats.errors.NoRespondersError):
            await client.request("nobody", timeout=10)


async def test_a_client_without_headers_gets_the_payload_alone(server):
    old, new = await server.raw(headers=False, no_responders=False), await server.raw()
    await old.sub("a")
    await new.pub("a", b"x", headers={"A": "b"})
    message = await old.next_msg()
    assert (message.head, message.data) == (b"", b"x")


async def test_info_names_the_server_and_then_the_account():
    async with Rig() as rig:
        client = await rig.raw()
        assert client.info["port"] == rig.port
        assert client.info["client_ip"] == "127.0.0.1"
        assert {
            "server_id",
            "version",
            "go",
            "host",
            "headers",
            "max_payload",
        } <= client.info.keys()
        assert not {"connect_urls", "auth_required"} & client.info.keys()
        second = await next_info(client)
        assert (second["connect_info"], second["remote_account"]) == (True, "$G")


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("nats.example", ("nats.example", 1)),
        ("nats.example:7", ("nats.example", 7)),
        ("fd00::7", ("fd00::7", 1)),
        ("[fd00::1]:7", ("fd00::1", 7)),
    ],
)
def test_an_advertised_address_may_have_its_own_port(address, expected):
    assert _parse_advertised(address, 1) == expected


async def test_a_client_that_does_not_log_in_is_closed():
    async with Rig(token="s3cret", auth_timeout_s=0.01) as rig:
        client = await rig.raw(handshake=False)
        assert client.info["auth_required"]
        assert [await client.line(), await client.line()] == [
            b"-ERR 'Authentication Timeout'",
            None,
        ]


async def test_a_client_that_answers_no_ping_is_stale():
    async with Rig(ping_interval_s=0.01) as rig:
        client = await rig.raw(handshake=False)
        lines = [await client.line() for _ in range(4)]
        assert lines == [b"PING", b"PING", b"-ERR 'Stale Connection'", None]


async def test_a_client_that_answers_pings_stays():
    async with Rig(ping_interval_s=0.01) as rig:
        client = await rig.raw(handshake=False)
        for _ in range(8):
            assert await client.line() == b"PING"
            await client.send(b"PONG\r\n")


async def test_connections_past_the_limit_are_refused_until_one_leaves():
    async with Rig(max_connections=1) as rig:
        first, second = await rig.raw(), await rig.raw(handshake=False)
        assert await second.line() == b"-ERR 'maximum connections exceeded'"
        await first.close()
        await eventually(lambda: rig.running[0].status().connections == 0)
        await rig.raw()


async def test_the_error_arrives_though_more_was_sent_behind_the_fault():
    async with Rig(max_payload=10) as rig:
        client = await rig.raw(protocol=0)
        await client.send(b"PUB a 4000000\r\n" + b"x" * 4_000_000)
        assert await client.line() == b"-ERR 'Maximum Payload Violation'"


@pytest.mark.parametrize(
    "limit",
    [
        {"max_pending": 1 << 20},
        {"max_total_pending": 1 << 20, "write_deadline_s": 3600},
        {"write_deadline_s": 0.01},
    ],
)
async def test_a_slow_consumer_is_cut_off_and_its_publisher_goes_on(limit):
    async with Rig(**limit) as rig:
        (gateway,), publisher = rig.running, await rig.raw()
        with never_reading(rig.port, b"big"):
            await eventually(lambda: gateway.status().subscriptions == 1)
            for _ in range(160):
                await publisher.pub("big", b"x" * 100_000)
            await publisher.flush()
            await eventually(lambda: gateway.status().connections == 1)
        assert (gateway.status().slow_consumers, gateway.status().subscriptions) == (1, 0)


async def test_a_wide_fan_out_is_whole_and_in_order_across_loop_turns():
    subscriptions, messages = 200, 3 * TURN_DELIVERIES // 200
    async with Rig(2) as rig:
        publisher, subscribers = await rig.raw(), [await rig.raw(0), await rig.raw(1)]
        for subscriber in subscribers:
            await subscriber.send(b"".join(b"SUB a %d\r\n" % n for n in range(subscriptions)))
            await subscriber.flush()
        await publisher.send(b"".join(b"PUB a 3\r\n%03d\r\n" % n for n in range(messages)))
        await publisher.pub("a", b"end")
        expected = [b"%03d" % n for n in range(messages) for _ in range(subscriptions)]
        for subscriber in subscribers:
            frames = await asyncio.wait_for(subscriber._reader.readuntil(b"end"), 30)
            assert [line for line in frames.split(b"\r\n") if line.isdigit()] == expected


async def test_all_of_a_departed_clients_subscriptions_end():
    async with Rig() as rig:
        (gateway,), client, count = rig.running, await rig.raw(), 2 * TURN_SUBSCRIPTIONS + 1
        await client.send(b"".join(b"SUB a.%d %d\r\n" % (n, n) for n in range(count)))
        await client.flush()
        assert gateway.status().subscriptions == count
        await client.close()
        await eventually(lambda: gateway.status().subscriptions == 0)


async def test_a_lame_duck_gives_notice_takes_no_one_and_returns_once_its_clients_have_left():
    async with Rig(2) as rig:
        leaving, staying = await rig.raw(0), await rig.raw(1)
        await next_info(leaving), await next_info(staying)
        ducking = asyncio.create_task(rig.lame_duck(0, 3600, 0))
        notice = await next_info(leaving)
        assert (notice["ldm"], notice["connect_urls"]) == (True, [rig.running[1].url])
        assert rig.running[0].url not in (await next_info(staying)).get("connect_urls", [])
        with pytest.raises(ConnectionRefusedError):
            await rig.raw(0)
        await leaving.flush()
        await leaving.close()
        await ducking


async def test_a_lame_duck_closes_those_who_stay():
    async with Rig() as rig:
        client = await rig.raw(protocol=0)
        await rig.lame_duck(0, 0, 0)
        assert await client.line() is None


async def test_a_fan_out_that_shares_its_encoding_gives_each_client_its_own_frames():
    read = b"HPUB a 12 13\r\nNATS/1.0\r\n\r\n1\r\nPUB a 1\r\n2\r\n"
    plain = b'CONNECT {"verbose":false}\r\n'
    kinds = [b"SUB a 1\r\n", b"SUB a 2\r\n", plain + b"SUB a 1\r\n", b"SUB a 1\r\nUNSUB 1 1\r\n"]

    async def frames_for(scripts):
        async with Rig(listening=False) as rig:
            clients = [await rig.logged_in(then=script) for script in scripts]
            await (await rig.logged_in()).send(read)
            return [client.written for client in clients]

    alone = {kind: (await frames_for([kind]))[0] for kind in kinds}
    assert len(set(alone.values())) == len(kinds)
    every_pair = [kind for pair in product(kinds, repeat=2) for kind in pair]
    assert await frames_for(every_pair) == [alone[kind] for kind in every_pair]


@pytest.mark.parametrize(
    ("sent", "verbs"),
    [(b"", [b"INFO"]), (b'CONNECT {"verbose":false}\r\nPING\r\n', [b"INFO", b"PONG"])],
)
def test_a_client_that_half_closes_at_once_still_gets_its_answers(sent, verbs):
    async def answers():
        async with Rig() as rig, asyncio.timeout(TIMEOUT_S):
            client = socket.create_connection(("127.0.0.1", rig.port))
            client.sendall(sent)
            client.shutdown(socket.SHUT_WR)
            reader, writer = await asyncio.open_connection(sock=client)
            with closing(writer):
                return await reader.read()

    assert [line[:4] for line in uvloop.run(answers()).splitlines()] == verbs


async def test_what_was_read_before_a_stream_ended_still_takes_effect():
    """TLS reports a client's close together with its last read, even if reading is paused."""
    async with Rig(listening=False) as rig:
        subscriber, leaving = await rig.logged_in(then=b"SUB a 1\r\n"), await rig.logged_in()
        count = TURN_DELIVERIES // OPERATION_COST
        leaving.connection.on_data(b"SUB b 1\r\nPUB a 0\r\n\r\n" * count)
        assert leaving.paused
        leaving.connection.on_closed()
        await eventually(lambda: rig.running[0].status().connections == 1)
        rig.running[0].flush()
        assert subscriber.written.count(b"MSG a ") == count
        assert rig.running[0].status().subscriptions == 1
