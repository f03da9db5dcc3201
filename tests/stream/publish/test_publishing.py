import pytest

from jetray.stream.limits import Limits
from jetray.wire.gateway import Replies
from tests.stream.rig import (
    ID,
    LAST,
    LAST_ID,
    LAST_SUBJECT,
    LAST_SUBJECT_SEQ,
    ROLLUP,
    SECOND,
    StreamRig,
    code,
    message,
)


def outcomes(answers):
    return [code(answer) or answer["seq"] for answer in answers]


@pytest.mark.parametrize("storage", ["file", "memory"])
@pytest.mark.parametrize("replicas", [1, 3, 5])
def test_each_message_with_a_reply_subject_is_acknowledged(replicas, storage):
    rig = StreamRig(replicas, storage=storage, name='S"%d')
    answers = rig.publish_all(message(), message(reply=""), message())
    assert answers == [{"stream": 'S"%d', "seq": 1}, {"stream": 'S"%d', "seq": 3}]
    assert rig.live() == [1, 2, 3]


def test_no_answer_comes_before_a_majority_has_synced():
    rig = StreamRig()
    rig.world.stalled_disks = {"b", "c"}
    rig.send(message(headers={ID: "x"}))
    rig.send(message(headers={ID: "x"}))
    rig.send(message(headers={LAST: 0}))
    rig.send(message())
    assert rig.answers() == []
    rig.world.stalled_disks = {"c"}
    assert outcomes(rig.answers()) == [1, 1, 10071, 2]


def test_with_async_persistence_an_ack_does_not_wait_for_the_disk():
    rig = StreamRig(1, persist_mode="async")
    rig.world.stalled_disks = {"a"}
    assert outcomes(rig.publish_all(message(), message(headers={LAST: 0}))) == [1, 10071]
    rig.world.stalled_disks = set()
    assert rig.state()["messages"] == 1


def test_a_message_is_republished_only_once_it_has_committed():
    rig = StreamRig(republish={"src": "s.>", "dest": "again.>"})
    rig.world.stalled_disks = {"b", "c"}
    assert rig.publish_all(message(reply="")) == []
    rig.world.stalled_disks = set()
    rig.world.run()
    assert [replies.subjects for replies in rig.gateway.pop_received(Replies)] == [[b"again.a"]]


def test_a_deposed_leader_refuses_nothing_on_stale_state():
    rig = StreamRig()
    rig.world.isolated = {"a"}
    assert rig.publish_all(message(headers={LAST: 7})) == []
    rig.wait_for_leader()
    assert rig.answers() == []


def test_a_follower_sends_clients_elsewhere():
    rig = StreamRig()
    rig.send(message(), message(reply=""), node="b")
    rig.send_request("INFO", node="b")
    assert (rig.answers(), rig.responses()) == ([503], [None])


def test_traffic_that_was_held_when_the_leadership_ended_may_be_sent_again():
    rig = StreamRig()
    rig.world.isolated = {"a"}
    rig.send_request("PURGE")
    rig.send(message())
    rig.send_request("INFO")
    rig.world.advance(4)
    assert (rig.answers(), rig.responses()) == ([503], [None])


def test_traffic_past_the_holding_limit_is_refused_at_once():
    rig = StreamRig(limits=Limits(max_queued_bytes=1000))
    rig.send_request("PURGE")
    rig.send(message(payload=bytes(2000)))
    rig.send(message())
    assert outcomes(rig.answers()) == [10167, 1]


def test_a_stream_without_acks_answers_nothing():
    rig = StreamRig(no_ack=True)
    assert rig.publish_all(message(), message(headers={LAST: 9})) == []
    assert rig.live() == [1]


def test_ids_are_remembered_for_exactly_the_window():
    rig = StreamRig(duplicate_window=5 * SECOND)
    answers = rig.publish_all(*(message(headers={ID: each}) for each in "112"))
    assert [(a["seq"], a.get("duplicate")) for a in answers] == [(1, None), (1, True), (2, None)]
    rig.world.advance(4.999)
    assert rig.publish(headers={ID: "1"})["duplicate"]
    rig.world.advance(0.002)
    assert rig.publish(headers={ID: "1"}) == {"stream": "S", "seq": 3}


def test_a_conditional_message_sent_again_is_a_duplicate_and_no_conflict():
    rig = StreamRig()
    again = [message(headers={ID: "x", LAST: 0, LAST_SUBJECT_SEQ: 0})] * 2
    assert outcomes(rig.publish_all(*again)) == [1, 1]


def test_a_longer_window_brings_back_no_id():
    rig = StreamRig(duplicate_window=5 * SECOND)
    rig.publish(headers={ID: "old"})
    rig.world.advance(4)
    rig.publish(headers={ID: "new"})
    rig.world.advance(2)
    rig.update(duplicate_window=60 * SECOND)
    assert outcomes(rig.publish_all(*(message(headers={ID: i}) for i in ("old", "new")))) == [3, 2]


def test_old_ids_leave_the_memory_of_every_replica():
    rig = StreamRig(limits=Limits(bucket_ids=4), duplicate_window=SECOND)
    for number in range(30):
        rig.publish(headers={ID: number})
        rig.world.advance(0.1)
    assert all(9 <= len(machine.state.ids) <= 14 for machine in rig.machines())
    rig.world.advance(1.5)
    assert [len(machine.state.ids) for machine in rig.machines()] == [0, 0, 0]


def test_old_ids_leave_long_before_the_oldest_message_expires():
    rig = StreamRig(duplicate_window=SECOND, max_age=3600 * SECOND)
    rig.publish()
    for name in ("first", "after a pause"):
        rig.publish(headers={ID: name})
        rig.world.advance(1.5)
        assert [len(machine.state.ids) for machine in rig.machines()] == [0, 0, 0]


def test_an_id_added_while_its_bucket_is_being_forgotten_stays():
    rig = StreamRig(duplicate_window=SECOND)
    rig.publish(headers={ID: "old"})
    rig.world.advance(0.9)
    rig.world.stalled_disks = {"b", "c"}
    rig.send(message(headers={ID: "new"}))
    rig.world.advance(0.2)
    rig.world.stalled_disks = set()
    assert outcomes(rig.answers()) == [2]
    assert rig.publish(headers={ID: "new"})["duplicate"]


def test_expectations_see_the_writes_in_flight():
    rig = StreamRig()
    for each in (
        message("s.1.a", headers={LAST_SUBJECT_SEQ: 0, ID: "first"}),
        message("s.1.a", headers={LAST_SUBJECT_SEQ: 0}),
        message("s.1.a", headers={LAST_SUBJECT_SEQ: 1, LAST_ID: "first"}),
        message("s.2.a", headers={LAST: 2}),
        message("s.1.b", headers={LAST_SUBJECT_SEQ: 2, LAST_SUBJECT: "s.1.*"}),
        message("s.1.c", headers={LAST_SUBJECT_SEQ: 2, LAST_SUBJECT: "s.1.*"}),
        message("s.1.c", headers={LAST_ID: "first"}),
    ):
        rig.send(each)
    assert outcomes(rig.answers()) == [1, 10071, 2, 3, 4, 10071, 10070]


@pytest.mark.parametrize(
    ("config", "headers"),
    [
        ({"max_msgs": 2}, {}),
        ({"max_bytes": 70}, {}),
        ({"allow_rollup_hdrs": True}, {ROLLUP: "all"}),
    ],
)
def test_an_expectation_sees_what_the_writes_in_flight_push_out(config, headers):
    rig = StreamRig(**config)
    rig.publish("s.a")
    rig.send(message("s.b", headers=headers), message("s.b"))
    rig.send(
        message("s.a", headers={LAST_SUBJECT_SEQ: 1}), message("s.a", headers={LAST_SUBJECT_SEQ: 0})
    )
    assert outcomes(rig.answers()) == [2, 3, 10071, 4]


def test_an_expectation_sees_an_expiry_in_flight():
    rig = StreamRig(max_age=SECOND)
    rig.publish("s.a")
    rig.world.stalled_disks = {"b", "c"}
    rig.world.advance(1.1)
    rig.send(
        message("s.a", headers={LAST_SUBJECT_SEQ: 1}), message("s.a", headers={LAST_SUBJECT_SEQ: 0})
    )
    rig.world.run()
    rig.world.stalled_disks = set()
    assert outcomes(rig.answers()) == [10071, 2]


@pytest.mark.parametrize(("text", "last"), [("s.>", 601), ("s.*.rare", 1), ("s.*.none", 0)])
def test_an_expectation_over_many_subjects_is_searched_in_slices(text, last):
    rig = StreamRig(limits=Limits(slice_size=8))
    rig.publish_all(message("s.300.rare"), *(message(f"s.{n}.x") for n in range(600)))
    rig.send(message(headers={LAST_SUBJECT_SEQ: last + 1, LAST_SUBJECT: text}))
    rig.send(message(headers={LAST_SUBJECT_SEQ: last, LAST_SUBJECT: text}))
    assert outcomes(rig.answers()) == [10071, 602]


def test_the_second_of_two_publishes_in_flight_to_a_full_subject_is_refused():
    rig = StreamRig(
        retention="workqueue", discard="new", max_msgs_per_subject=1, discard_new_per_subject=True
    )
    rig.send(message(payload=b"first"))
    rig.send(message(payload=b"second"))
    assert outcomes(rig.answers()) == [1, 10077]
    assert rig.live() == [1]


def test_a_full_stream_takes_messages_that_replace_others():
    rig = StreamRig(discard="new", max_msgs=2, max_msgs_per_subject=1)
    subjects = ["s.a", "s.a", "s.a", "s.b", "s.c", "s.b", "s.a"]
    assert outcomes(rig.publish_all(*map(message, subjects))) == [1, 2, 3, 4, 10077, 5, 6]
    assert rig.live() == [5, 6]


@pytest.mark.interpreted
def test_a_full_disk_refuses_writes_and_serves_reads_and_deletes(monkeypatch):
    rig = StreamRig()
    rig.publish_all(message(), message())
    monkeypatch.setattr(type(rig.world.replica("S", "a").driver.context), "refuses_messages", True)
    assert code(rig.publish()) == 10023
    assert rig.api("MSG.GET", seq=1)["message"]["seq"] == 1
    assert rig.api("MSG.DELETE", seq=1)["success"]
    assert rig.api("PURGE")["purged"] == 1


def test_counters_add_up_in_flight_and_under_a_new_leader(monkeypatch):
    monkeypatch.setattr("jetray.stream.write.counters.COUNTER_CACHE", 2)
    rig = StreamRig(allow_msg_counter=True, max_msgs_per_subject=1)
    adds = [message(f"s.{n % 5}", headers={"Nats-Incr": f"+{10**30}"}) for n in range(10)]
    totals = [int(answer["val"]) // 10**30 for answer in rig.publish_all(*adds)]
    assert totals == [1] * 5 + [2] * 5
    rig.fail_over()
    assert rig.publish("s.0", headers={"Nats-Incr": "-1"})["val"] == str(2 * 10**30 - 1)
    rig.api("PURGE", filter="s.0")
    assert rig.publish("s.0", headers={"Nats-Incr": "+1"})["val"] == "1"
    assert code(rig.publish("s.0", headers={"Nats-Incr": "9" * 5000})) == 10171
