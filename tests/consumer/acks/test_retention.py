import pytest

from jetray.stream.limits import Limits
from jetray.wire.envelope import Channel
from jetray.wire.gateway import ApiRequest, Pulls
from tests.consumer.rig import SECOND, Rig, summary
from tests.stream.rig import ID, code, message


@pytest.fixture
def queue():
    return Rig(retention="workqueue")


@pytest.fixture
def interest():
    return Rig(retention="interest", limits=Limits(slice_size=64))


def to_stream(envelope):
    return envelope.to.mailbox == "S" and envelope.sender.mailbox.startswith("S-")


def test_confirmed_ack_waits_until_the_message_is_gone(queue):
    queue.fill(2)
    queue.create()
    first, _ = queue.pull(2)
    queue.world.drop = to_stream
    assert queue.ack(first, reply="done") == 0
    assert queue.ack(first, reply="again") == 0
    assert queue.live() == [1, 2]
    queue.world.drop = lambda envelope: False
    queue.world.advance(1)
    assert len(queue.answers()) == 2
    assert queue.live() == [2]


def drop_consumer_entries(rig):
    group = rig.groups["C"]
    rig.world.drop = lambda sent: sent.channel == Channel.RAFT and sent.to.mailbox == group


def test_a_message_goes_while_its_ack_commits_and_the_confirmation_waits_for_both(queue):
    queue.fill(2)
    queue.create()
    first, _ = queue.pull(2)
    drop_consumer_entries(queue)
    assert queue.ack(first, reply="done") == 0
    assert (queue.live(), queue.answers()) == ([2], [])
    queue.world.drop = lambda envelope: False
    queue.world.advance(0.5)
    assert len(queue.answers()) == 1


def test_a_message_that_went_before_its_ack_was_lost_is_finished_by_the_next_leader(queue):
    queue.fill(2)
    queue.create(ack_wait=SECOND)
    first, _ = queue.pull(2)
    drop_consumer_entries(queue)
    queue.ack(first)
    assert queue.live() == [2]
    queue.world.crash(queue.world.leader(queue.groups["C"]))
    queue.world.drop = lambda envelope: False
    queue.await_leader()
    queue.world.advance(2)
    assert summary(queue.pull(2)) == [2]
    assert queue.counts() == (0, 1, 1)


def test_a_group_keeps_a_message_until_its_ack_has_committed(queue):
    queue.fill(2)
    queue.create(metadata={"jetray.group.key": "subject"})
    (first,) = queue.pull()
    drop_consumer_entries(queue)
    queue.ack(first)
    assert queue.live() == [1, 2]


def test_new_leader_passes_on_acks_that_the_stream_never_got(queue):
    queue.fill(2)
    queue.create()
    first, _ = queue.pull(2)
    queue.world.drop = to_stream
    queue.ack(first)
    queue.world.crash(queue.world.leader(queue.groups["C"]))
    queue.world.drop = lambda envelope: False
    queue.await_leader()
    queue.world.advance(2)
    assert queue.live() == [2]


def test_message_that_used_up_its_deliveries_stays_until_a_late_ack(queue):
    queue.fill(1)
    queue.create(max_deliver=1, ack_wait=SECOND)
    (got,) = queue.pull()
    queue.world.advance(2)
    assert queue.live() == [1]
    queue.ack(got)
    assert queue.live() == []


def test_reset_removes_nothing_from_a_work_queue(queue):
    queue.fill(3)
    queue.create()
    queue.call(queue.groups["C"], "RESET", ["C"], {"seq": 3})
    queue.ack(*queue.pull())
    assert queue.live() == [1, 2]


def test_consumers_that_never_ack_lose_no_message(queue):
    queue.fill(6, "s.{}")
    for n in range(6):
        queue.create("E", durable=False, filter_subject=f"s.{n}")
        assert summary(queue.pull(name="E")) == [n + 1]
        queue.delete("E")
    assert queue.live() == [1, 2, 3, 4, 5, 6]


def test_delayed_naks_survive_an_update_of_the_stream(queue):
    queue.fill(5)
    queue.create()
    queue.ack(*queue.pull(5), body="-NAK 2s")
    queue.update()
    assert queue.pull(5) == []
    assert summary(queue.received(2.1)) == [1, 2, 3, 4, 5]


def test_id_is_still_a_duplicate_after_its_message_was_acked_away(queue):
    queue.create()
    queue.publish(headers={ID: "1"})
    queue.ack(*queue.pull(), reply="done")
    assert queue.publish(headers={ID: "1"})["duplicate"]


def test_every_job_can_be_published_again_as_soon_as_its_ack_is_confirmed():
    one_each = {"discard": "new", "max_msgs_per_subject": 1, "discard_new_per_subject": True}
    queue = Rig(retention="workqueue", **one_each)
    queue.fill(6000, "s.{}")
    queue.create(max_waiting=5000, max_ack_pending=-1)
    for _ in range(2):
        inboxes = [b"inbox.%d" % n for n in range(5000)]
        queue.gateway.send(queue.groups["C"], Pulls([1] * 5000, [1] * 5000, inboxes, [b""] * 5000))
        received = queue.received()
        assert sorted(got.to.encode() for got in received) == sorted(inboxes)
        assert queue.ack(*received, reply="done") == 5000
        answers = queue.publish_all(*[message(got.subject) for got in received])
        assert set(map(code, answers)) == {None}
    assert len(queue.live()) == 6000


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ({"filter_subject": "s.*.b"}, 10100),
        ({}, 10099),
        ({"filter_subject": "s.b", "ack_policy": "all"}, 10098),
        ({"filter_subject": "s.b", "deliver_policy": "new"}, 10101),
        ({"filter_subject": "s.b", "num_replicas": 1}, 10134),
        ({"filter_subject": "s.b"}, None),
    ],
)
def test_work_queue_consumers_may_not_overlap(queue, config, error):
    queue.create("A", filter_subject="s.a.*")
    assert code(queue.create("B", **config)) == error


def test_work_queue_filter_cannot_be_updated_into_an_overlap(queue):
    queue.create("A", filter_subject="s.a")
    queue.create("B", filter_subject="s.b")
    assert code(queue.create("B", filter_subject="s.*")) == 10100


def test_message_that_nobody_wants_is_not_kept(interest):
    assert interest.publish("s.a")["seq"] == 1
    interest.create(filter_subject="s.b")
    interest.publish_all(message("s.a"), message("s.b"))
    assert interest.live() == [3]


@pytest.mark.parametrize("bystanders", [0, 10])
def test_message_goes_when_its_last_consumer_has_acked(interest, bystanders):
    for n in range(bystanders):
        interest.create(f"X{n}", filter_subject=f"s.x{n}.>")
    interest.create("A")
    interest.create("B", filter_subject="s.*")
    interest.fill(3)
    interest.ack(*interest.pull(3, "A")[1:])
    assert interest.live() == [1, 2, 3]
    assert interest.ack(*interest.pull(2, "B"), reply="done") == 2
    assert list(interest.machine.contents.live) == [1, 3]


def test_delivery_counts_as_the_ack_where_none_is_wanted(interest):
    interest.create(ack_policy="none")
    interest.fill(3)
    interest.pull(2)
    assert interest.live() == [3]


def test_deleting_a_consumer_frees_only_its_own_messages():
    interest = Rig(retention="interest")
    interest.create("A", filter_subject="s.a")
    interest.create("B", filter_subject="s.b")
    for _ in range(100):
        interest.fill(1000, "s.a")
        interest.fill(1000, "s.b")
    interest.delete("A")
    assert interest.state(subjects_filter=">")["subjects"] == {"s.b": 100_000}


def test_new_leader_finishes_a_sweep(interest):
    interest.create("A", filter_subject="s.a")
    interest.create("B", filter_subject="s.b")
    interest.fill(1000, "s.a")
    interest.fill(1, "s.b")
    leader = interest.machine

    def halfway(envelope):
        return leader.contents.count < 500

    interest.world.drop = halfway
    interest.gateway.send("S", ApiRequest(0, "CONSUMER.DELETE", "$G", ["S", "A"], b""))
    interest.world.run()
    assert 1 < leader.contents.count < 500
    interest.world.drop = lambda envelope: False
    interest.fail_over()
    assert interest.live() == [1001]


def test_narrower_filter_frees_what_it_leaves_out(interest):
    interest.create()
    interest.fill(4, "s.{}")
    interest.create(filter_subjects=["s.1", "s.3"])
    assert interest.live() == [2, 4]
    assert summary(interest.pull(4)) == [2, 4]


def test_reset_moves_the_interest_both_ways(interest):
    interest.create("A")
    interest.create("B")
    interest.fill(4)
    interest.ack(*interest.pull(4, "A"))
    interest.call(interest.groups["A"], "RESET", ["A"], {"seq": 2})
    interest.call(interest.groups["B"], "RESET", ["B"], {"seq": 4})
    assert interest.live() == [2, 3, 4]


def test_change_to_interest_retention_removes_what_was_acked_before():
    rig = Rig()
    rig.fill(3)
    rig.create()
    rig.ack(*rig.pull(2))
    rig.update(retention="interest")
    assert rig.live() == [3]


def test_consumer_that_starts_at_the_last_message_keeps_none_before_it(interest):
    interest.create("B")
    interest.fill(2)
    interest.create("A", deliver_policy="last")
    interest.ack(*interest.pull(2, "B"))
    assert interest.live() == [2]


def test_return_to_interest_retention_keeps_what_a_reset_brought_back(interest):
    interest.create("A")
    interest.create("B")
    interest.fill(3)
    interest.ack(*interest.pull(3, "A"))
    interest.update(retention="limits")
    interest.delete("B")
    interest.call(interest.groups["A"], "RESET", ["A"], {"seq": 2})
    interest.world.drop = lambda envelope: b"Progress" in envelope.data
    interest.update(retention="interest")
    interest.world.drop = lambda envelope: False
    interest.world.advance(1)
    assert interest.live() == [2, 3]
