import asyncio

import pytest

from tests.support.waiting import eventually


async def create_shop(server):
    raw = await server.raw()
    await raw.api("STREAM.CREATE.S", {"name": "S", "subjects": ["s.>"], "allow_atomic": True})
    config = {"durable_name": "C", "ack_policy": "explicit", "max_batch": 100}
    await raw.api("CONSUMER.CREATE.S.C", {"stream_name": "S", "config": config})
    return raw


@pytest.fixture
async def shop(server, remote):
    """A raw client for a server with stream S and consumer C. The remote has a `client` for it."""
    raw = await create_shop(server)
    await remote(f"client = client_for({server.url!r}, timeout_s=20)")
    return raw


async def test_each_operation_is_reported_with_its_name_latency_and_size(shop, server, remote):
    async def answer(request):
        await request.respond(b"a reply")

    responder = await server.connect()
    await responder.subscribe("prices.*", cb=answer)
    await responder.flush()
    await responder.flush()  # the first one's ping overtakes the subscription

    results = await remote("""
        batch = [Event("s.7.opened", b"12"), Event("s.7.paid", b"345")]
        (
            client.publish("s.v2.41", b"1234", headers={"Colour": "red"}).seq,
            client.append("S", batch, aggregate="s.7.*", expected_version=0).version,
            client.publish_core("news.9", b"123", name="headlines"),
            client.request("prices.8f3a", b"?").data.decode(),
            [[each.subject, each.headers.get("Colour")] for each in client.fetch("S", "C", 10)],
        )
    """)

    fetched = [["s.v2.41", "red"], ["s.7.opened", None], ["s.7.paid", None]]
    assert results == [1, 3, True, "a reply", fetched]
    assert [(each.kind, each.name, each.size_bytes, each.error) for each in remote.reported] == [
        ("connect", server.url, 0, None),
        ("publish", "s.v2.*", 4, None),
        ("append", "S", 5, None),
        ("core", "headlines", 3, None),
        ("request", "prices.*", 7, None),
        ("fetch", "S.C", 9, None),
        ("ack", "S.C", 0, None),
    ]
    assert all(each.ms > 0 for each in remote.reported)
    info = await shop.api("CONSUMER.INFO.S.C")
    assert (info["ack_floor"]["stream_seq"], info["num_ack_pending"]) == (3, 0)


async def test_a_fetch_that_finds_nothing_is_no_failure_and_has_no_latency(shop, remote):
    assert await remote("client.fetch('S', 'C', 5, wait_s=0.05)") == []
    assert remote.reported[-1] == ("fetch", "S.C (empty)", None, 0, None)

    async def publish_once_it_waits():
        async def is_waiting():
            return (await shop.api("CONSUMER.INFO.S.C"))["num_waiting"]

        await eventually(is_waiting)
        await shop.request("s.late", b"late")

    fetch = remote("late = client.fetch('S', 'C', 5, wait_s=60, ack=False)")
    await asyncio.gather(fetch, publish_once_it_waits())
    assert remote.reported == [("fetch", "S.C (waited)", None, 4, None)]

    again = "client.nak(late); client.fetch('S', 'C', wait_s=60)[0].metadata.num_delivered"
    assert await remote(again) == 2
    assert remote.rows[0] == ("nak", "S.C", None)


async def test_a_failure_is_reported_with_its_cause_and_the_task_goes_on(shop, server, remote):
    async def refuse(request):
        headers = {"Nats-Service-Error-Code": "404", "Nats-Service-Error": "no item 17"}
        await responder.publish(request.reply, headers=headers)

    responder = await server.connect()
    await responder.subscribe("items", cb=refuse)
    await responder.flush()
    await responder.flush()  # the first one's ping overtakes the subscription
    await shop.request("s.1", b"")
    causes = {
        "publish('nowhere')": "no response from stream",
        "publish('s.*')": "has a wildcard",
        "publish('s.a', headers={'A': 'b\\r\\nNats-Rollup: all'})": "has a line break",
        "publish('s.a', bytes(2**21))": "maximum payload",
        "publish('s.a', headers={'Nats-Expected-Last-Sequence': '9'})": "err_code=10071",
        "append('S', [Event('s.1')], expected_version=0)": "Conflict: 's.*' is at version *, not *",
        "request('nobody')": "no responders",
        "request('items')": "ServiceError: code=404 no item *",
        "fetch('S', 'MISSING')": "no such stream or consumer",
        "fetch('S', 'C', 101)": "Exceeded MaxRequestBatch",
        "fetch('S', 'C', 0)": "batch must be",
    }

    for call, cause in causes.items():
        assert not await remote(f"client.{call}")
        [(_, _, error)] = remote.rows
        assert cause in error

    assert await remote("client.publish('s.a').seq") == 2


async def test_a_block_is_one_row_and_locusts_own_exceptions_pass_through(jetray_server, remote):
    await create_shop(jetray_server)
    stopped = await remote(f"""
        from locust.exception import StopUser
        client = client_for({jetray_server.url!r})
        for expected in 2, 99:
            with client.measure("flow", "two"):
                client.connection.publish("s.a")
                assert client.connection.publish("s.b").seq == expected, "out of order"
        try:
            with client.measure("flow", "stopped"):
                raise StopUser
        except StopUser:
            stopped = True
        stopped
    """)

    assert stopped
    assert remote.rows == [("flow", "two", None), ("flow", "two", "AssertionError: out of order")]


async def test_ids_multiply_neither_rows_nor_errors(jetray_server, remote):
    await remote(f"""
        import itertools, uuid
        client = client_for({jetray_server.url!r})
        for number in range(50):
            client.request(f"users.{{uuid.uuid4()}}.order-{{number}}.get")
            with client.measure("check", "id"):
                raise KeyError(f"{{uuid.uuid4()}} of user{{number}}")
    """)
    assert len(set(remote.rows)) == 2

    await remote("""
        for letters in itertools.product("abcdefg", repeat=3):
            client.publish_core("users." + "".join(letters))
            with client.measure("check", "name"):
                raise KeyError(letters)
    """)
    names = {name for kind, name, _ in remote.rows if kind == "core"}
    errors = {error for kind, _, error in remote.rows if kind == "check"}
    assert len(names) <= 101 and "(other subjects)" in names
    assert len(errors) <= 101 and "KeyError" in errors


async def test_a_killed_fetch_leaves_no_pull_to_take_a_message(shop, remote):
    async def is_waiting():
        return (await shop.api("CONSUMER.INFO.S.C"))["num_waiting"]

    await remote("waiting = gevent.spawn(client.fetch, 'S', 'C', wait_s=60)")
    await eventually(is_waiting)

    await remote("waiting.kill(); client.connection.publish_core('x'); client.publish('s.a')")

    assert remote.rows == [("publish", "s.a", None)]
    assert await remote("len(client.fetch('S', 'C', wait_s=20))") == 1
