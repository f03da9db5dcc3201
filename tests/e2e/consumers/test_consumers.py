"""Consumers through real gateways. A test that takes `server` holds for nats-server as well."""

import asyncio

import pytest

from tests.support.waiting import eventually

SECOND = 10**9
PUSH = {"deliver_subject": "out"}
PRIORITY = {"priority_policy": "pinned_client", "priority_groups": ["g"]}

CONFIGS = [
    {},
    {"ack_policy": "none"},
    {"ack_policy": "all", "max_ack_pending": -5, "max_deliver": -7, "max_batch": -1},
    {"backoff": [SECOND, 2 * SECOND], "ack_wait": 9 * SECOND, "max_deliver": 2},
    {"backoff": [SECOND, SECOND], "max_deliver": 1},
    {"backoff": [-1]},
    {"ack_wait": -1},
    {"description": "x" * 4097},
    {"num_replicas": -1},
    {"mem_storage": True, "headers_only": True, "sample_freq": "20%", "metadata": {"a": "b"}},
    {"rate_limit_bps": 1},
    {"idle_heartbeat": SECOND},
    {"flow_control": True},
    {"max_expires": 5},
    {"filter_subject": "s.a", "filter_subjects": ["s.b"]},
    {"filter_subjects": ["s.a", ""]},
    {"filter_subjects": ["s.a", "s.*"]},
    {"filter_subjects": ["s.a", "s.a"]},
    {"filter_subjects": ["s.*.a", "s.a.*"]},
    {"filter_subject": "s..a"},
    {"opt_start_seq": 1},
    {"deliver_policy": "new", "opt_start_time": "2020-01-01T00:00:00Z"},
    {"deliver_policy": "by_start_sequence"},
    {"deliver_policy": "by_start_time"},
    {"deliver_policy": "by_start_time", "opt_start_time": "2020-01-01T00:00:00.5Z"},
    {"deliver_policy": "last_per_subject"},
    {"pause_until": "2020-01-01T00:00:00Z"},
    {"durable_name": "", "inactive_threshold": 0},
    {"durable_name": "other"},
    PUSH,
    PUSH | {"deliver_group": "q", "flow_control": True, "idle_heartbeat": SECOND},
    PUSH | {"flow_control": True},
    PUSH | {"idle_heartbeat": 1},
    PUSH | {"max_waiting": 1},
    PUSH | {"ack_policy": "none", "max_ack_pending": 1},
    PUSH | PRIORITY,
    {"deliver_subject": "out.*"},
    {"deliver_subject": "s.loop"},
    PRIORITY,
    PRIORITY | {"priority_groups": []},
    PRIORITY | {"priority_groups": [""]},
    PRIORITY | {"priority_groups": ["not valid"]},
    {"priority_groups": ["g"]},
    {"priority_timeout": SECOND},
]
UPDATES = [
    {"description": "new", "ack_wait": SECOND, "max_deliver": 3, "filter_subject": "s.a"},
    {"deliver_policy": "new"},
    {"ack_policy": "all"},
    {"replay_policy": "original"},
    {"max_waiting": 3},
    {"mem_storage": True},
    PUSH,
]


async def with_stream(server):
    client = await server.raw()
    await client.api("STREAM.CREATE.S", {"name": "S", "subjects": ["s.>"]})
    return client


async def create(client, name, config, **request):
    config = {"durable_name": name, "ack_policy": "explicit", **config}
    body = {"stream_name": "S", "config": config, **request}
    return await client.api(f"CONSUMER.CREATE.S.{name}", body)


def comparable(answer):
    answer.get("config", {}).get("metadata", {}).pop("_nats.ver", None)
    return {key: value for key, value in answer.items() if key not in ("created", "ts", "cluster")}


@pytest.mark.parametrize("pedantic", [False, True])
async def test_configs_get_the_same_defaults_and_errors(jetray_server, nats_server, pedantic):
    clients = [await with_stream(server) for server in (jetray_server, nats_server)]
    clients[0].checks_schemas = clients[1].checks_schemas = False
    for n, config in enumerate(CONFIGS):
        ours, theirs = [await create(each, f"C{n}", config, pedantic=pedantic) for each in clients]
        assert comparable(ours) == comparable(theirs), config


async def test_updates_are_validated_alike(jetray_server, nats_server):
    clients = [await with_stream(server) for server in (jetray_server, nats_server)]
    for n, config in enumerate(UPDATES):
        for client in clients:
            await create(client, f"C{n}", {})
        ours, theirs = [await create(each, f"C{n}", config, action="update") for each in clients]
        assert comparable(ours) == comparable(theirs), config


async def test_old_create_subjects_work(server):
    client = await with_stream(server)
    durable = {"stream_name": "S", "config": {"durable_name": "D"}}
    assert (await client.api("CONSUMER.DURABLE.CREATE.S.D", durable))["name"] == "D"
    assert (await client.api("CONSUMER.CREATE.S", durable))["error"]["err_code"] == 10020
    name = (await client.api("CONSUMER.CREATE.S", {"stream_name": "S", "config": {}}))["name"]
    assert (await client.api("CONSUMER.NAMES.S"))["consumers"] == sorted(["D", name])
    assert (await create(client, "a/b", {}))["error"]["err_code"] == 10127


async def test_deleting_the_stream_ends_waiting_pulls(jetray_cluster):
    client = await with_stream(jetray_cluster)
    await create(client, "C", {})
    sid = await client.sub("inbox")
    await client.pub("$JS.API.CONSUMER.MSG.NEXT.S.C", reply="inbox")
    assert (await client.api("CONSUMER.INFO.S.C"))["num_waiting"] == 1
    await client.api("STREAM.DELETE.S")
    assert (await client.next_msg(sid)).status == "409 Consumer Deleted"


async def test_ordered_consumer_reads_past_its_flow_control_window(server):
    js = (await server.connect()).jetstream()
    await js.add_stream(name="S", subjects=["s.>"])
    for n in range(100):
        await js.publish("s.a", (b"%d" % n).ljust(65536))
    subscription = await js.subscribe("s.a", ordered_consumer=True)
    assert [int((await subscription.next_msg(10)).data) for _ in range(100)] == list(range(100))


async def test_deliver_group_is_shared_by_members_on_other_nodes(jetray_cluster):
    clients = [(await jetray_cluster.connect(node)).jetstream() for node in range(3)]
    await clients[0].add_stream(name="S", subjects=["s.>"], num_replicas=3)
    received = {1: [], 2: []}
    for node, got in received.items():

        async def on_message(message, got=got):
            got.append(int(message.data))

        await clients[node].subscribe("s.a", queue="workers", cb=on_message)
    await asyncio.gather(*(clients[0].publish("s.a", b"%d" % n) for n in range(200)))
    await eventually(lambda: len(received[1] + received[2]) >= 200)
    assert sorted(received[1] + received[2]) == list(range(200))
    assert received[1] and received[2]
