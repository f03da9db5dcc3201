"""How committed outputs reach their streams, each once and in order."""

import pytest

from jetray.consumer import limits
from jetray.wire.consumer_feed import is_outputs
from tests.consumer.keyed.rig import StatefulGroup
from tests.consumer.rig import SECOND


def numbered(count, first=0):
    return [b"%d" % n for n in range(first, first + count)]


def blocked_events(rig):
    rig.outcomes()
    return [event for event in rig.events if event["type"].endswith("outbox_blocked")]


def lose_answers(rig):
    """Let the target store what it is sent, and keep the group from hearing of it."""
    group = rig.groups["C"]
    rig.world.drop = lambda sent: (sent.sender.mailbox, sent.to.mailbox) == ("OUT", group)


def test_outputs_are_stored_once_however_long_their_answers_are_lost():
    rig = StatefulGroup(target={"duplicate_window": SECOND})
    lose_answers(rig)
    rig.handle("a", outputs=numbered(2))
    rig.world.advance(60)
    rig.handle("a", outputs=numbered(2, 2))
    rig.out.api("PURGE")
    rig.restart_all()
    assert rig.targets()["OUT"]["outputs"] == 4
    rig.cut_off(None)
    rig.stored()
    assert (rig.out.state()["last_seq"], rig.records()) == (4, [0, 0, 0])


def test_a_request_that_comes_very_late_stores_nothing():
    rig, held = StatefulGroup(), []
    rig.world.drop = lambda sent: is_outputs(sent.data) and held.append(sent)
    for output in numbered(3):
        rig.handle("a", outputs=[output])
    assert rig.stored() == numbered(3)
    late, rig.world.drop = list(held), lambda sent: False
    for sent in late:
        rig.world.send(sent)
    assert late
    assert rig.stored() == numbered(3)


def test_more_outputs_than_one_request_holds_keep_their_order(monkeypatch):
    monkeypatch.setattr(limits, "SENT_OUTPUTS", 3)
    rig, outputs = StatefulGroup(), [*numbered(10), bytes(3 << 20), b"last"]
    rig.handle("a", outputs=outputs)
    assert rig.stored() == outputs


def test_a_full_queue_says_why_and_holds_back_only_commits_for_its_stream():
    rig = StatefulGroup(limits={"outbox_bytes": 100}, max_deliver=1)
    other = rig.new_target("OTHER")
    rig.cut_off("OUT")
    rig.handle("a", outputs=[bytes(100)])
    rig.world.advance(3)
    rig.add("a")
    (got,) = rig.fetch()
    outcome = rig.commit(got, b"1", [b"second"])
    assert outcome.startswith(
        "retry: the outbox for stream OUT is full: the stream does not answer"
    )
    assert (rig.targets()["OUT"]["full"], rig.value("a")) == (True, None)
    rig.handle("b", outputs=[b"elsewhere"], to=other)
    assert rig.stored(other) == [b"elsewhere"]
    rig.cut_off(None)
    rig.world.advance(3)
    assert rig.commit(got, b"1", [b"second"]) == "committed"
    assert rig.stored() == [bytes(100), b"second"]


def test_outputs_wait_for_room_in_a_stream_that_discards_new():
    rig = StatefulGroup(target={"discard": "new", "max_msgs": 2})
    rig.handle("a", outputs=numbered(3))
    assert rig.stored() == numbered(2)
    target = rig.targets()["OUT"]
    assert (target["state"], target["outputs"]) == ("waiting", 1)
    assert "maximum messages exceeded" in rig.info()["jetray"]["output_error"]
    rig.out.api("PURGE")
    assert rig.stored() == [b"2"]
    assert rig.targets()["OUT"] == {"state": "flowing", "outputs": 0, "bytes": 0}


def test_dropping_an_output_that_its_stream_refuses_lets_the_rest_follow():
    rig = StatefulGroup(target={"max_msg_size": 5})
    rig.handle("a", outputs=[b"0", b"too large", b"2"])
    assert rig.stored() == [b"0"]
    assert "await no decision" in rig.control("OUTBOX.RESUME", stream="OUT")["error"]["description"]
    assert rig.control("OUTBOX.DROP", stream="OUT", first_only=True)["outputs"] == 1
    assert (rig.stored(), rig.records()) == ([b"0", b"2"], [0, 0, 0])


def test_a_reset_keeps_the_outbox():
    rig = StatefulGroup()
    rig.cut_off("OUT")
    rig.handle("a", outputs=[b"0"])
    rig.call(rig.await_leader(), "RESET", ["C"], {"seq": 2})
    rig.cut_off(None)
    assert rig.stored() == [b"0"]


def test_a_recreated_stream_takes_over_if_nothing_waited_for_the_old_one():
    rig = StatefulGroup()
    rig.handle("a", outputs=[b"old"])
    rig.stored()
    rig.recreate_target()
    rig.handle("a", outputs=[b"new"])
    assert (rig.stored(), blocked_events(rig)) == ([b"new"], [])


@pytest.mark.parametrize(("decision", "kept"), [("RESUME", [b"0", b"1"]), ("DROP", [])])
def test_a_recreated_stream_blocks_waiting_outputs_until_an_operator_decides(decision, kept):
    rig = StatefulGroup()
    rig.cut_off("OUT")
    rig.handle("a", outputs=[b"0"])
    rig.recreate_target()
    rig.handle("a", outputs=[b"1"])
    assert rig.stored() == []
    (event,) = blocked_events(rig)
    assert (event["target"], event["consumer"]) == ("OUT", "C")
    assert "recreated or restored" in event["reason"]
    rig.consumer_fails_over()
    assert rig.stored() == []
    assert rig.info()["jetray"]["outputs_blocked"] == 2
    assert rig.control(f"OUTBOX.{decision}", stream="OUT")["outputs"] == 2
    rig.handle("a", outputs=[b"2"])
    assert (rig.stored(), rig.records()) == ([*kept, b"2"], [0, 0, 0])


def test_a_stream_that_has_lost_outputs_blocks_the_next():
    rig = StatefulGroup()
    behind = next(node for node in rig.world.hosts if node != rig.world.leader("OUT"))
    rig.world.drop = lambda sent: (sent.to.node, sent.to.mailbox) == (behind, "OUT")
    rig.handle("a", outputs=[b"lost"])
    rig.world.advance(0.1)
    rig.world.delete("OUT", set(rig.world.hosts) - {behind})
    rig.cut_off(None)
    rig.recover_by_force("OUT", behind)
    rig.handle("a", outputs=[b"next"])
    assert rig.stored() == []
    assert "the stream has lost outputs" in rig.targets()["OUT"]["reason"]
    rig.control("OUTBOX.RESUME", stream="OUT")
    assert rig.stored() == [b"next"]


def test_a_forced_recovery_of_the_group_fences_its_leases_and_blocks_its_targets():
    rig = StatefulGroup()
    rig.handle("a", outputs=[b"0"])
    rig.add("b")
    (old,) = rig.fetch()
    rig.stored()
    rig.recover_by_force(rig.groups["C"], rig.world.leader(rig.groups["C"]))
    assert rig.commit(old).startswith("unknown")
    rig.handle("a", outputs=[b"1"])
    assert rig.stored() == [b"0"]
    assert "the group has lost commits" in rig.targets()["OUT"]["reason"]
    rig.control("OUTBOX.RESUME", stream="OUT")
    assert rig.stored() == [b"0", b"1"]


@pytest.mark.parametrize(("decision", "again"), [("RESUME", [b"pay"]), ("DROP", [])])
def test_a_group_that_has_lost_all_memory_of_a_target_is_blocked_too(decision, again):
    rig = StatefulGroup("a", ack_wait=SECOND)
    (got,), group = rig.fetch(), rig.groups["C"]
    rig.world.advance(0.5)
    behind = next(node for node in rig.world.hosts if node != rig.world.leader(group))
    rig.world.drop = lambda sent: (sent.to.node, sent.to.mailbox) == (behind, group)
    rig.send_commit(got, outputs=[b"pay"])
    rig.world.until(lambda: rig.out.machine.contents.count)
    assert rig.outcomes() == [{"outcome": "committed"}]
    rig.world.delete(group, set(rig.world.hosts) - {behind})
    rig.cut_off(None)
    rig.recover_by_force(group, behind)
    assert rig.commit(*rig.fetch(), outputs=[b"pay"]) == "committed"
    assert rig.stored() == [b"pay"]
    assert "the group has lost commits" in rig.targets()["OUT"]["reason"]
    rig.control(f"OUTBOX.{decision}", stream="OUT")
    rig.handle("a", outputs=[b"next"])
    assert rig.stored() == [b"pay", *again, b"next"]


def test_an_idle_target_makes_room_for_another_and_can_come_back(monkeypatch):
    monkeypatch.setattr(limits, "MAX_TARGETS", 1)
    rig = StatefulGroup()
    other = rig.new_target("OTHER")
    for target in (rig.out, other):
        rig.handle("a", outputs=[b"0"], to=target)
        assert rig.stored(target) == [b"0"]
    rig.cut_off("OUT")
    rig.handle("a", outputs=[b"1"])
    rig.add("b")
    outcome = rig.commit(*rig.fetch(), outputs=[b"1"], to=other)
    assert outcome == "retry: a group may have outputs waiting for 1 streams at most"
    rig.cut_off(None)
    assert (rig.stored(), list(rig.targets())) == ([b"0", b"1"], ["OUT"])
    assert rig.gateway.claims[rig.groups["C"]][1].targets == ("OUT",)


def test_a_closed_outbox_takes_no_outputs_for_a_while():
    rig = StatefulGroup("a")
    (got,) = rig.fetch()
    rig.control("OUTBOX.CLOSE")
    rig.consumer_fails_over()
    assert rig.commit(got, outputs=[b"0"]) == "retry: the group is being deleted"
    rig.world.advance(limits.OUTBOX_CLOSED_S)
    assert rig.commit(got, outputs=[b"0"]) == "committed"


def test_outputs_get_their_streams_subject_transform():
    rig = StatefulGroup(target={"subject_transform": {"src": "out.*", "dest": "kept.$1"}})
    rig.handle("a", outputs=[b"0"])
    rig.stored()
    assert rig.out.machine.contents.messages.subject_of(1) == b"kept.x"
