"""Idle watchers get new messages straight from their stream, and their clients cannot tell."""

from random import Random

import pytest

from jetray.consumer.limits import HEARTBEAT_SLACK, UNLOGGED_DELIVERIES
from jetray.stream.limits import TURN_WATCHER_BYTES, WATCHER_BYTES, WATCHER_MESSAGES
from jetray.wire.envelope import Channel
from jetray.wire.gateway import MultiDeliveries
from tests.consumer.rig import SECOND, Rig, summary
from tests.stream.rig import message

WATCH = {"ack_policy": "none", "flow_control": True, "idle_heartbeat": 5 * SECOND}
ORDERED = {**WATCH, "durable": False, "mem_storage": True, "num_replicas": 1}


def watch(rig, name, **config):
    rig.create(name, **{**ORDERED, "deliver_subject": name, **config})
    return rig.subscribe(name, name)


def with_watchers(count, replicas=1):
    rig = Rig(replicas, max_msgs_per_subject=1)
    for number in range(count):
        watch(rig, f"w{number}", filter_subject="s.>", deliver_policy="last_per_subject")
    rig.received()
    return rig


def entries_of(rig, name):
    group = rig.groups[name]
    return rig.world.replica(group, rig.world.leader(group)).store.last_index


def envelopes_of_puts(rig, puts):
    sent = []
    rig.world.drop = lambda envelope: sent.append(envelope.channel)
    for _ in range(puts):
        rig.fill(1)
    return [channel for channel in sent if channel != Channel.HEARTBEAT]


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_put_takes_as_many_envelopes_for_many_watchers_as_for_one_and_no_entry(replicas):
    one, many = with_watchers(1, replicas), with_watchers(40, replicas)
    before = entries_of(many, "w7")
    assert envelopes_of_puts(many, 15) == envelopes_of_puts(one, 15)
    assert entries_of(many, "w7") == before
    got = [(each.to, each.seq, each.consumer_seq) for each in many.received()]
    assert sorted(got) == sorted((f"w{n}", seq, seq) for n in range(40) for seq in range(1, 16))
    assert many.info("w7")["delivered"]["consumer_seq"] == 15


def test_the_log_catches_up_with_direct_deliveries_at_a_limit():
    rig = with_watchers(1)
    rounds, before = UNLOGGED_DELIVERIES // WATCHER_MESSAGES + 1, entries_of(rig, "w0")
    for _ in range(rounds):
        rig.fill(WATCHER_MESSAGES, "s.{}")
    assert summary(rig.received()) == list(range(1, rounds * WATCHER_MESSAGES + 1))
    assert entries_of(rig, "w0") == before + 1
    committed = rig.world.machine(rig.groups["w0"]).state
    assert committed.cursor == committed.consumer_seq == rounds * WATCHER_MESSAGES


def test_a_large_message_for_many_watchers_goes_in_several_envelopes():
    rig = with_watchers(40)
    rig.fill(1, payload=bytes(WATCHER_BYTES - 100))
    packets = rig.gateway.pop_received(MultiDeliveries)
    assert sum(len(each.to) for each in packets) == 40
    assert (
        max(sum(map(len, each.payloads)) for each in packets) <= TURN_WATCHER_BYTES + WATCHER_BYTES
    )


def test_periodic_checks_visit_the_stream_and_none_of_its_watchers():
    rig = with_watchers(5)
    host = rig.world.hosts["a"]
    assert len(host.replicas) == 6
    assert host.assigned() == [host.replicas["S"]]


def test_the_heartbeats_of_watchers_that_began_apart_go_out_together():
    rig, interval_s, times = Rig(1), 5, {}
    for number in range(50):
        watch(rig, f"w{number}")
        rig.world.advance(0.01)
    rig.received()
    for _ in range(1200):
        for got in rig.received(0.01):
            times.setdefault(got.to, []).append(round(rig.world.now_s, 2))
    assert len(times) == 50
    assert len({first for first, _ in times.values()}) <= 1 + 0.5 / (interval_s * HEARTBEAT_SLACK)
    assert all(second - first == pytest.approx(interval_s) for first, second in times.values())


def as_seen(received, to):
    """What a client gets, apart from the consumer's name and from heartbeats."""
    mine = [got for got in received if got.to == to and not got.status]
    return [(got.subject, got.reply.split(".")[4:], got.head, got.data) for got in mine]


@pytest.mark.parametrize(
    "config",
    [{}, {"filter_subject": "s.a"}, {"headers_only": True}, {"filter_subjects": ["s.b", "s.c"]}],
    ids=str,
)
def test_a_watcher_gets_what_a_durable_consumer_does(config):
    random, rig, received = Random(1), Rig(1, max_msgs_per_subject=70), []
    watch(rig, "W", inactive_threshold=300 * SECOND, **config)
    rig.create("D", deliver_subject="D", **WATCH, **config)
    rig.subscribe("D", "D")
    for _ in range(150):
        step = random.randrange(12)
        if step == 0:
            listening = random.random() < 0.7
            received += rig.subscribe("W", "W", listening) + rig.subscribe("D", "D", listening)
        elif step == 1:
            assert rig.counts("W") == rig.counts("D")
        else:
            headers = random.choice([{}, {"A": "b"}, {"Jetray-Replay": "1"}])
            subjects = random.choices(["s.a", "s.b", "s.c"], k=random.choice([1, 1, 1, 3, 70]))
            rig.publish_all(*[message(subject, b"x" * step, headers) for subject in subjects])
        received += rig.received(random.choice([0, 0, 0.5, 3]))
    assert len(as_seen(received, "W")) > 100
    assert as_seen(received, "W") == as_seen(received, "D")
    assert entries_of(rig, "W") < entries_of(rig, "D") / 2


def test_flow_control_counts_direct_deliveries():
    rig, statuses = Rig(1), {}
    watch(rig, "W")
    rig.create("D", deliver_subject="D", **WATCH)
    rig.subscribe("D", "D")
    for _ in range(50):
        rig.fill(1, payload=bytes(60_000))
    for got in rig.received():
        statuses.setdefault(got.to, []).append(got.status or got.seq)
    assert statuses["W"] == statuses["D"]
    assert "100 FlowControl Request" in statuses["W"] and 50 not in statuses["W"]


def test_a_direct_delivery_never_overtakes_a_poll_result():
    rig, held = with_watchers(1), []
    to_watcher = rig.groups["w0"]
    rig.world.drop = lambda sent: sent.to.mailbox == to_watcher and not held.append(sent)
    rig.fill(WATCHER_MESSAGES + 1, "s.{}")
    rig.fill(1)
    assert rig.received() == []
    rig.world.drop = lambda sent: False
    for envelope in held:
        rig.world.send(envelope)
    assert summary(rig.received()) == list(range(1, WATCHER_MESSAGES + 3))


@pytest.mark.parametrize("seed", range(4))
def test_a_watcher_misses_and_repeats_nothing_while_its_stream_and_its_session_stall(seed):
    random, rig, held, received = Random(seed), Rig(3), [], []
    watch(rig, "W", filter_subject="s.a", inactive_threshold=300 * SECOND)
    group = rig.groups["W"]

    def hold(envelope):
        ends = envelope.to.mailbox, envelope.sender.mailbox
        return envelope.channel == Channel.MACHINE and group in ends and not held.append(envelope)

    def release():
        rig.world.drop = lambda envelope: False
        while held:
            rig.world.send(held.pop(0))

    for number in range(200):
        step = random.randrange(16)
        if step == 0:
            rig.world.drop = hold
        elif step < 3:
            release()
        elif step == 3:
            rig.world.hosts[rig.world.leader(group)].replicas["S"].call(
                lambda driver: driver.machine.consumers._end_sessions([group])
            )
        elif step == 4:
            rig.world.replica("S", rig.world.leader("S")).call(lambda d: d.context.step_down())
            rig.world.advance(0.5)
            rig.wait_for_leader()
        else:
            rig.fill(random.choice([1, 1, 2, WATCHER_MESSAGES + 1]), random.choice(["s.a", "s.b"]))
        received += rig.received(0.02 * (number % 2))
    release()
    got = [each for each in received + rig.received(3) if not each.status]
    assert [each.seq for each in got] == list(rig.machine.contents.select([b"s.a"]))
    assert [each.consumer_seq for each in got] == list(range(1, len(got) + 1))
    assert len(got) > 500


def test_a_paused_watcher_gets_nothing_until_the_pause_ends():
    rig = with_watchers(1)
    rig.call("S", "PAUSE", ["w0"], {"pause_until": "2100-01-01T00:00:00Z"})
    rig.fill(1)
    assert rig.received(1) == []
    rig.call("S", "PAUSE", ["w0"], {})
    assert summary(rig.received(1)) == [1]
