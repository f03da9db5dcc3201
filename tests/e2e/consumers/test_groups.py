"""Message groups through real gateways, from nats-py and from `jetray group`."""

import asyncio

import pytest
from click.testing import CliRunner

from jetray.cli.main import main
from tests.e2e.consumers.group_churn import Churn
from tests.support.waiting import eventually


@pytest.fixture
async def orders(jetray_cluster):
    """JetStream with two streams, and a function that runs `jetray group` on ORDERS G."""
    js = (await jetray_cluster.connect()).jetstream()
    await js.add_stream(name="ORDERS", subjects=["orders.*"], num_replicas=3, retention="workqueue")
    await js.add_stream(name="DEAD", subjects=["dead.>"], num_replicas=3)

    async def cli(command, *options, exit_code=0):
        arguments = ["group", command, "ORDERS", "G", *options, "-s", jetray_cluster.urls[1]]
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments)
        assert result.exit_code == exit_code, result.output
        return result.output

    return js, cli


async def terminate(member):
    """Fetch a member's next message and terminate it.

    The server confirms once the message is parked, or stored as a dead letter.
    """
    (message,) = await member.fetch(1)
    await message._client.request(message.reply, b"+TERM", 15)


async def test_parked_key_is_listed_released_and_skipped(orders):
    js, cli = orders
    await cli("create", "--key", "tokens:2", "--on-dead", "hold")
    for subject, body in [("a", b"a1"), ("a", b"a2"), ("b", b"b1")]:
        await js.publish(f"orders.{subject}", body)
    member = await js.pull_subscribe_bind("G", "ORDERS")
    first, other = await member.fetch(2)
    assert (first.data, other.data) == (b"a1", b"b1")
    await first.term()
    await other.in_progress()
    await js.consumer_info("ORDERS", "G")

    rows = [line.split() for line in (await cli("keys")).splitlines()[-2:]]
    assert [row[:3] for row in rows] == [["a", "parked", "2"], ["b", "leased", "1"]]
    assert "0 ready, 1 leased, 0 delayed, 1 parked" in await cli("members")
    assert "key 'b' is not parked" in await cli("release", "b", exit_code=1)

    await cli("release", "a")
    (again,) = await member.fetch(1)
    assert (again.data, again.metadata.num_delivered) == (b"a1", 2)
    await again.term()
    await js.consumer_info("ORDERS", "G")
    assert "at another message, 1" in await cli("skip", "a", "--sequence", "2", exit_code=1)
    await cli("skip", "a", "--sequence", "1")
    assert [message.data for message in await member.fetch(1)] == [b"a2"]


async def test_dead_letters_are_republished_in_order_and_once(orders):
    js, cli = orders
    await cli("create", "--key", "subject", "--dead-letter", "dead.orders")
    await js.publish("dead.orders", b"somebody else's")
    member = await js.pull_subscribe_bind("G", "ORDERS")
    for subject, body in [("a", b"a1"), ("b", b"b1"), ("a", b"a2")]:
        await js.publish(f"orders.{subject}", body, headers={"Nats-Msg-Id": body.decode()})
        await (await member.fetch(1))[0].term()

    async def all_dead():
        return (await js.stream_info("ORDERS")).state.messages == 0

    await eventually(all_dead)
    assert "republished: 2" in await cli("replay", "--republish", "--key", "orders.a")
    assert "republished: 1" in await cli("replay", "--republish")
    assert "republished: 0" in await cli("replay", "--republish")
    assert (await js.stream_info("DEAD")).state.messages == 1
    back = [await js.get_msg("ORDERS", seq) for seq in (4, 5, 6)]
    assert [(each.subject, each.headers["Jetray-Msg-Id"]) for each in back] == [
        ("orders.a", "a1"),
        ("orders.a", "a2"),
        ("orders.b", "b1"),
    ]


async def test_parked_message_without_a_key_is_released_by_its_sequence(orders):
    js, cli = orders
    await cli("create", "--key", "header:Order-Id")
    await js.publish("orders.a", b"no key")
    member = await js.pull_subscribe_bind("G", "ORDERS")
    await terminate(member)
    assert "with no key, which run in no order: 1" in await cli("members")
    assert "Give a KEY" in await cli("release", exit_code=2)
    assert "Released keyless message 1." in await cli("release", "--sequence", "1")
    assert [message.data for message in await member.fetch(1)] == [b"no key"]


async def test_plain_consumer_is_not_taken_for_a_group(orders):
    js, cli = orders
    await js.add_consumer("ORDERS", durable_name="G")
    assert "not a message group" in await cli("keys", exit_code=1)
    for options in (), ("--republish",):
        refusal = await cli("replay", *options, exit_code=1)
        assert "no jetray.dead_letter" in refusal and "may have been" not in refusal


async def test_keys_keep_their_order_while_members_and_leaders_come_and_go(jetray_cluster):
    cluster = jetray_cluster.broker

    async def kill_leader(kind, node):
        await cluster.kill(cluster.names.index(node), kind)

    await Churn(await jetray_cluster.connect(), cluster.urls, seed=0).run(kill_leader, changes=4)
