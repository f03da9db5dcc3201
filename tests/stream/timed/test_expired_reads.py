"""No read returns a message that is past `max_age` or its TTL, however late it is removed."""

import pytest

from jetray.protocol.headers import status_of
from jetray.stream.limits import Limits
from jetray.stream.timed import maintenance
from jetray.wire.envelope import Channel
from jetray.wire.gateway import GetResults, Gets
from tests.consumer.rig import Rig, summary
from tests.stream import rig as streams
from tests.stream.rig import LAST_SUBJECT, LAST_SUBJECT_SEQ, SECOND, code, message


class Lagging:
    """Makes streams whose messages live for 2 s, and whose removal has fallen a minute behind."""

    def __init__(self, by_ttl):
        self.by_ttl = by_ttl

    def stream(self, **config):
        limit = {"allow_msg_ttl": True} if self.by_ttl else {"max_age": 2 * SECOND}
        self.rig = rig = Rig(allow_direct=True, **limit, **config)
        self.put("s.first", headers={"Nats-Incr": 1} if "allow_msg_counter" in config else {})
        rig.world.advance(2.1)  # the leader rests after it has removed this one
        assert rig.live() == []
        return rig

    def put(self, subject, payload=b"", headers=None):
        ttl = {"Nats-TTL": 2} if self.by_ttl else {}
        return self.rig.publish(subject, payload, ttl | (headers or {}))

    def old_and_new(self):
        """Sequences 2 and 3 have expired, and 4 has not."""
        self.put("s.old", b"old")
        self.put("s.both", b"old")
        self.rig.world.advance(1)
        self.put("s.both", b"new")
        self.rig.world.advance(1.001)
        assert list(self.rig.machine.contents.live) == [2, 3, 4]


@pytest.fixture(params=["max_age", "ttl"])
def lagging(request, monkeypatch):
    monkeypatch.setattr(maintenance, "EXPIRY_GAP_S", 60)
    return Lagging(request.param == "ttl")


def test_gets_leave_out_expired_messages(lagging):
    rig = lagging.stream()
    lagging.old_and_new()
    start_time = "2020-01-01T00:00:00Z"
    for request, found in [
        ({"seq": 2}, None),
        ({"last_by_subj": "s.old"}, None),
        ({"last_by_subj": "*.old"}, None),
        ({"next_by_subj": "s.old"}, None),
        ({"next_by_subj": "s.both"}, 4),
        ({"next_by_subj": "s.*"}, 4),
        ({"start_time": start_time}, 4),
    ]:
        assert rig.api("MSG.GET", **request).get("message", {}).get("seq") == found, request
        rig.send_direct_get(**request)
        assert rig.direct_answers() == [b"new" if found else 404], request
        rig.responses()
    for request, answers in [
        ({"batch": 10, "next_by_subj": "s.>"}, [b"new", 204]),
        ({"batch": 10, "next_by_subj": "s.old"}, [404]),
        ({"multi_last": ["s.>"]}, [b"new", 204]),
        ({"multi_last": ["s.>"], "up_to_seq": 3}, [404]),
    ]:
        rig.send_direct_get(**request)
        assert rig.direct_answers() == answers, request


def test_batched_gets_of_last_values_leave_them_out(lagging):
    rig = lagging.stream()
    lagging.old_and_new()
    rig.gateway.send("S", Gets(1, [b"s.old", b"s.both"]))
    rig.world.run()
    (replies,) = rig.gateway.pop_received(GetResults)
    assert (status_of(replies.headers[0])[0], replies.payloads) == (404, [b"", b"new"])


def test_an_expired_message_uncovers_an_older_one_that_lives_longer(monkeypatch):
    monkeypatch.setattr(maintenance, "EXPIRY_GAP_S", 60)
    lagging = Lagging(by_ttl=True)
    rig = lagging.stream()
    rig.publish("s.a", b"kept")
    lagging.put("s.a")
    rig.world.advance(2.001)
    assert rig.api("MSG.GET", last_by_subj="s.a")["message"]["seq"] == 2
    rig.create(deliver_policy="last_per_subject", filter_subject="s.>")
    assert summary(rig.pull(5)) == [2]
    assert rig.live() == [2, 3]


def test_expectations_take_an_expired_message_as_gone(lagging):
    rig = lagging.stream()
    lagging.old_and_new()
    assert code(rig.publish("s.old", headers={LAST_SUBJECT_SEQ: 2})) == 10071
    assert code(rig.publish("s.x", headers={LAST_SUBJECT_SEQ: 0, LAST_SUBJECT: "*.old"})) is None
    assert code(rig.publish("s.old", headers={LAST_SUBJECT_SEQ: 0})) is None


def test_an_expired_message_does_not_fill_its_subject(lagging):
    rig = lagging.stream(max_msgs_per_subject=1, discard="new", discard_new_per_subject=True)
    lagging.put("s.lock")
    assert code(lagging.put("s.lock")) == 10077
    rig.world.advance(2.001)
    assert code(lagging.put("s.lock")) is None
    assert code(lagging.put("s.lock")) == 10077


def test_an_expired_counter_starts_again(monkeypatch):
    monkeypatch.setattr(maintenance, "EXPIRY_GAP_S", 60)
    rig = Lagging(by_ttl=False).stream(allow_msg_counter=True)
    assert rig.publish(headers={"Nats-Incr": 5})["val"] == "5"
    rig.world.advance(2.001)
    assert rig.publish(headers={"Nats-Incr": 1})["val"] == "1"


def test_a_schedule_does_not_publish_a_source_that_expires_as_it_fires():
    rig = Rig(allow_msg_ttl=True, allow_msg_schedules=True)
    plan = {"Nats-Schedule": "@every 3s", "Nats-Schedule-Target": "s.out"}
    rig.publish("s.plan", b"own", plan | {"Nats-Schedule-Source": "s.reading"})
    rig.publish("s.reading", b"stale", {"Nats-TTL": 2})
    for node in "abc":
        rig.world.crash(node)
    rig.world.advance(4)
    rig.restart_all()
    rig.world.advance(0.1)
    assert rig.api("MSG.GET", last_by_subj="s.out")["message"]["data"] == "b3du"


@pytest.mark.parametrize("kind", ["mirror", "sources"])
def test_copies_leave_out_expired_messages(lagging, kind):
    rig = lagging.stream()
    lagging.old_and_new()
    origin = {"name": "S"} if kind == "mirror" else [{"name": "S"}]
    copy = streams.StreamRig(beside=rig, name="C", subjects=[], **{kind: origin})
    rig.world.until(lambda: copy.machine.contents.count)
    assert copy.machine.contents.messages.read(range(10), 1000).payloads == [b"new"]


@pytest.mark.parametrize("config", [{}, {"metadata": {"jetray.group.key": "subject"}}])
def test_consumers_leave_out_expired_messages(lagging, config):
    rig = lagging.stream()
    lagging.old_and_new()
    assert rig.create(**config)["num_pending"] == 1
    assert summary(rig.pull(5)) == [4]


@pytest.mark.parametrize("beside_a_follower", [False, True])
def test_what_expires_after_it_was_read_ahead_or_delivered_is_not_sent(lagging, beside_a_follower):
    rig = lagging.stream()
    rig.create(max_ack_pending=2)
    if beside_a_follower:
        rig.api("LEADER.STEPDOWN")
        rig.world.until(lambda: rig.world.leader("S") not in (None, "a"))
        rig.wait_for_leader()
        lagging.put("s.first")
        rig.world.advance(2.1)
    seqs = [lagging.put("s.a")["seq"] for _ in range(3)]
    rig.world.advance(1)
    fresh = lagging.put("s.a")["seq"]
    first, second = rig.pull(10)
    rig.world.advance(1.001)
    rig.send_ack(first, body="+ACK", reply="")
    rig.ack(second, body="-NAK")
    assert summary(rig.received()) == [fresh]
    assert rig.live() == [*seqs, fresh]


def drop_poll_results(rig):
    """The consumer hears no more from its stream, as if that one's process had stalled."""
    group = rig.groups["C"]
    rig.world.drop = lambda envelope: (
        envelope.channel == Channel.MACHINE and envelope.to.mailbox == group
    )


@pytest.mark.parametrize("config", [{}, {"metadata": {"jetray.group.key": "subject"}}])
def test_a_consumer_drops_what_it_read_ahead_without_being_told(lagging, config):
    rig = lagging.stream()
    rig.create(**config)
    first, *_ = [lagging.put(f"s.{n}")["seq"] for n in range(3)]
    rig.world.advance(0.002)
    fresh = lagging.put("s.fresh")["seq"]
    rig.world.advance(1.5)
    assert summary(rig.pull(1)) == [first]
    drop_poll_results(rig)
    rig.world.advance(0.499)
    assert summary(rig.pull(5)) == [fresh]


def test_a_consumer_drops_a_redelivery_that_it_read_ahead(lagging):
    rig = lagging.stream()
    rig.create()
    first, _ = [lagging.put("s.a")["seq"] for _ in range(2)]
    rig.world.advance(0.002)
    fresh = lagging.put("s.a")["seq"]
    rig.world.advance(1.5)
    rig.ack(*rig.pull(3), body="-NAK")
    assert summary(rig.pull(1)) == [first]
    drop_poll_results(rig)
    rig.world.advance(0.499)
    assert summary(rig.pull(5)) == [fresh]


def test_each_message_that_was_read_ahead_goes_by_its_own_ttl():
    rig = Rig(max_age=3 * SECOND, allow_msg_ttl=True)
    rig.create()
    for ttl in (60, 2, 60, "never", "2s", None):
        rig.publish(headers={"Nats-TTL": ttl} if ttl else {})
    rig.world.advance(1.9)
    assert summary(rig.pull(1)) == [1]
    drop_poll_results(rig)
    rig.world.advance(0.2)
    assert summary(rig.pull(1)) == [3]
    rig.world.advance(1)
    assert summary(rig.pull(5)) == [4]


def test_a_longer_max_age_keeps_what_a_consumer_has_read_ahead():
    rig = Rig(max_age=2 * SECOND)
    rig.create()
    rig.fill(3)
    rig.world.advance(1.5)
    assert summary(rig.pull(1)) == [1]
    rig.update(max_age=60 * SECOND)
    rig.world.advance(1)
    assert (summary(rig.pull(5)), rig.counts()) == ([2, 3], (0, 3, 0))


def test_nothing_that_expired_during_an_outage_is_delivered():
    rig = Rig(max_age=2 * SECOND, subject_delete_marker_ttl=60 * SECOND)
    rig.create()
    rig.fill(20, "s.{}")
    rig.world.advance(1)
    for node in "abc":
        rig.world.crash(node)
    rig.world.advance(2)
    rig.restart_all()
    rig.await_leader()
    assert summary(rig.pull(100) + rig.received(0.5)) == list(range(21, 41))


def test_a_longer_max_age_brings_back_what_a_consumer_had_not_passed(monkeypatch):
    monkeypatch.setattr(maintenance, "EXPIRY_GAP_S", 60)
    lagging = Lagging(by_ttl=False)
    rig = lagging.stream()
    lagging.old_and_new()
    assert rig.create()["num_pending"] == 1
    rig.update(max_age=60 * SECOND)
    assert summary(rig.pull(5) + rig.received(0.1)) == [2, 3, 4]


def test_markers_keep_up_with_5000_keys_a_second_when_a_round_takes_a_tenth_of_one():
    rig = streams.StreamRig(1, max_age=2 * SECOND, subject_delete_marker_ttl=SECOND)
    world, contents = rig.world, rig.machine.contents
    world.stalled_disks = {"a"}
    for step in range(45):
        rig.send(*[message(f"s.{step}.{n}", reply="") for n in range(500)])
        world.advance(0.1)
        world.finish_syncs("a")
    assert world.now.wall_ns - contents.messages.time_of(contents.first_seq) < 2.5 * SECOND
    world.stalled_disks = set()
    world.advance(4)
    assert (contents.count, contents.last_seq) == (0, 2 * 45 * 500)


def test_a_subject_that_expires_over_several_slices_gets_one_marker():
    limits = Limits(slice_size=2)
    rig = streams.StreamRig(3, limits, max_age=2 * SECOND, subject_delete_marker_ttl=SECOND)
    rig.publish_all(*[message(f"s.{n % 3}") for n in range(20)])
    rig.world.advance(2.1)
    assert rig.state(subjects_filter=">")["subjects"] == {"s.0": 1, "s.1": 1, "s.2": 1}
    assert rig.live() == [21, 22, 23]
