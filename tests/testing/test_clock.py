"""When `advance` returns, all that came due has happened. So nothing here waits or polls."""

import json
import logging
from datetime import UTC, datetime, timedelta

import pytest
from nats.js.api import AckPolicy, ConsumerConfig, RetentionPolicy


@pytest.fixture(autouse=True)
def _nothing_is_logged(caplog):
    """A jump makes no node seem silent, and no clock seem wrong."""
    yield
    records = caplog.get_records("call")
    assert [each.getMessage() for each in records if each.levelno >= logging.WARNING] == []


async def pull_now(client, stream, consumer):
    subject, inbox = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}", client.new_inbox()
    subscription = await client.subscribe(inbox)
    await client.publish(subject, b'{"no_wait": true}', inbox)
    message = await subscription.next_msg()
    return message if message.reply else None


@pytest.mark.parametrize("replicas", [1, 3])
async def test_a_message_comes_again_after_its_ack_wait_and_no_sooner(
    jetray_broker, client, js, replicas
):
    await js.add_stream(name="S", num_replicas=replicas)
    await js.add_consumer("S", durable_name="C", ack_wait=3600)
    await js.publish("S")
    for deliveries in range(1, 6):
        assert (await pull_now(client, "S", "C")).metadata.num_delivered == deliveries
        await jetray_broker.advance(3000)
        assert await pull_now(client, "S", "C") is None
        await jetray_broker.advance(timedelta(minutes=10))


async def test_an_ack_that_is_still_in_the_client_comes_before_the_jump(jetray_broker, client, js):
    await js.add_stream(name="S", num_replicas=3, retention=RetentionPolicy.WORK_QUEUE)
    await js.add_consumer("S", durable_name="C", max_deliver=1)
    advisories = await client.subscribe("$JS.EVENT.ADVISORY.CONSUMER.MAX_DELIVERIES.>")
    for _ in range(10):
        await js.publish("S")
        await (await pull_now(client, "S", "C")).ack()
        await jetray_broker.advance(60)
        assert (await js.stream_info("S")).state.messages == 0
    assert advisories.pending_msgs == 0


@pytest.mark.parametrize("replicas", [1, 3])
async def test_messages_pass_their_max_age(jetray_broker, js, replicas):
    await js.add_stream(name="S", max_age=86400, num_replicas=replicas)
    await js.add_consumer("S", durable_name="C")
    for kept in 1, 2, 2, 2:
        await js.publish("S")
        assert (await js.stream_info("S")).state.messages == kept
        await jetray_broker.advance(timedelta(hours=13))
        assert (await js.stream_info("S")).state.messages == 1
        assert (await js.consumer_info("S", "C")).num_pending == 1


async def test_message_ids_are_forgotten_after_the_duplicate_window(jetray_broker, js):
    await js.add_stream(name="S")
    duplicates = []
    for seconds in 0, 60, 70:
        await jetray_broker.advance(seconds)
        duplicates.append(bool((await js.publish("S", headers={"Nats-Msg-Id": "a"})).duplicate))
    assert duplicates == [False, True, False]


async def test_a_schedule_fires_and_a_ttl_ends(jetray_broker, client, js):
    config = {"name": "S", "subjects": ["s.>"], "allow_msg_schedules": True, "allow_msg_ttl": True}
    assert "error" not in json.loads(
        (await client.request("$JS.API.STREAM.CREATE.S", json.dumps(config).encode())).data
    )
    await jetray_broker.advance(timedelta(days=400))
    at = (jetray_broker.now + timedelta(days=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
    await js.publish("s.a", headers={"Nats-Schedule": f"@at {at}", "Nats-Schedule-Target": "s.due"})
    await js.publish("s.short", headers={"Nats-TTL": "1h"})

    async def subjects():
        return set((await js.stream_info("S", ">")).state.subjects)

    await jetray_broker.advance(timedelta(hours=23))
    assert await subjects() == {"s.a"}
    await jetray_broker.advance(timedelta(hours=2))
    assert await subjects() == {"s.due"}


async def test_everything_goes_on_working_decades_later(jetray_broker, client, js):
    await js.add_stream(name="OLD", num_replicas=3)
    await js.add_stream(name="COPY", num_replicas=3, mirror={"name": "OLD"})
    watched = await js.subscribe("OLD", config=ConsumerConfig(ack_policy=AckPolicy.NONE))
    leader = (await js.stream_info("OLD")).cluster.leader

    await jetray_broker.advance(timedelta(days=49 * 365))
    await js.add_stream(name="NEW", num_replicas=3)
    await js.add_consumer("NEW", durable_name="C", ack_wait=600)
    await js.publish("NEW")
    await js.publish("OLD", b"later")
    assert (await watched.next_msg()).data == b"later"
    stored = (await pull_now(client, "NEW", "C")).metadata.timestamp
    assert abs(stored - jetray_broker.now) < timedelta(minutes=5)
    assert stored.year - datetime.now(UTC).year in (48, 49)
    await jetray_broker.advance(600)
    assert (await pull_now(client, "NEW", "C")).metadata.num_delivered == 2
    assert (await js.stream_info("OLD")).cluster.leader == leader
    assert (await js.stream_info("COPY")).state.messages == 1


async def test_a_bad_duration_is_refused(jetray_broker):
    with pytest.raises(ValueError, match="at least 0"):
        await jetray_broker.advance(-1)
    with pytest.raises(ValueError, match="at most 50 years"):
        await jetray_broker.advance(timedelta(days=51 * 365))
    assert jetray_broker.now - datetime.now(UTC) < timedelta(seconds=1)
