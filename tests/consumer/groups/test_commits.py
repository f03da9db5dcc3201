"""Which commits and acks a group with state takes, and what it answers."""

import pytest

from jetray.consumer import limits
from jetray.consumer.state import keyed_state
from jetray.replica.resources import Full
from tests.consumer.groups.test_groups import DEAD, KEY, Group
from tests.consumer.keyed.rig import STATE, StatefulGroup, state_of
from tests.consumer.rig import SECOND, Rig
from tests.stream.rig import message

ENDED = "refused: the lease has ended"


@pytest.mark.parametrize("retention", ["limits", "interest", "workqueue"])
def test_a_commit_finishes_its_message_with_a_value_and_outputs(retention):
    rig = StatefulGroup("aab", stream={"retention": retention})
    first, other = rig.fetch(9)
    assert state_of(first) is state_of(other) is None
    assert rig.commit(first, b"1", [b"x", b"y"]) == "committed"
    assert rig.live() == ([1, 2, 3] if retention == "limits" else [2, 3])
    assert [state_of(got) for got in rig.fetch(9)] == [b"1"]
    assert rig.stored() == [b"x", b"y"]
    assert rig.records() == [1, 1, 1]


def test_a_repeat_changes_nothing_and_is_still_committed_after_a_failover_and_a_reset():
    rig = StatefulGroup("a")
    (got,) = rig.fetch()
    for value in (b"1", b"2"):
        rig.send_commit(got, value, [value])
    assert rig.outcomes() == [{"outcome": "committed"}] * 2
    rig.consumer_fails_over()
    assert rig.commit(got, b"3", [b"3"]) == "committed"
    rig.call(rig.await_leader(), "RESET", ["C"], {"seq": 1})
    assert rig.commit(got, b"4", [b"4"]) == "committed"
    assert (rig.value("a"), rig.stored()) == (b"1", [b"1"])


@pytest.mark.parametrize("body", ["+ACK", "+TERM", "-NAK", "+NXT"])
def test_a_lease_from_before_a_reset_is_fenced_though_its_numbers_are_the_same(body):
    rig = StatefulGroup("a")
    (old,) = rig.fetch()
    rig.call(rig.await_leader(), "RESET", ["C"], {"seq": 1})
    (new,) = rig.fetch()
    assert old.reply.split(".")[:9] == new.reply.split(".")[:9]
    assert rig.commit(old, b"old", [b"old"]) == ENDED
    rig.ack(old, body=body)
    assert rig.commit(new, b"new", [b"new"]) == "committed"
    assert (rig.value("a"), rig.stored()) == (b"new", [b"new"])


def test_a_lease_of_a_deleted_group_cannot_commit_in_its_successor():
    rig = StatefulGroup("a")
    (old,) = rig.fetch()
    rig.call("S", "DELETE", ["C"], {"jetray_force": True})
    rig.create(**rig.config_of_group)
    (new,) = rig.fetch()
    assert rig.commit(old, b"old").startswith("unknown")
    assert rig.commit(new) == "committed"
    assert rig.value("a") is None


@pytest.mark.parametrize("leased_again", [False, True])
def test_a_late_ack_or_commit_completes_nothing(leased_again):
    rig = StatefulGroup("a", ack_wait=SECOND)
    (late,) = rig.fetch()
    rig.world.advance(2)
    holders = rig.fetch() if leased_again else []
    assert rig.ack(late, reply="done") == 0
    assert rig.commit(late, b"late") == ENDED
    (holder,) = holders or rig.fetch()
    assert rig.commit(holder, b"1") == "committed"
    assert (rig.commit(late, b"late"), rig.value("a")) == (ENDED, b"1")


def test_an_ack_without_its_fence_completes_nothing():
    rig = StatefulGroup("a")
    (got,) = rig.fetch()
    fenced, tokens = got.reply, got.reply.split(".")
    got.reply = ".".join(tokens[:4] + tokens[6:11])
    rig.ack(got)
    got.reply = fenced
    assert rig.commit(got, b"1") == "committed"


@pytest.mark.parametrize("body", ["+ACK", "+TERM"])
def test_other_ways_to_finish_leave_the_value(body):
    rig = StatefulGroup(more={"jetray.group.on_dead": "continue"})
    rig.handle("a", b"1")
    rig.add("a")
    rig.ack(*rig.fetch(), body=body)
    assert rig.handle("a") == b"1"


def test_a_run_commits_in_prefixes_and_only_its_first_message_has_the_value():
    rig = StatefulGroup()
    rig.handle("a", b"0")
    rig.add("aaaa")
    run = rig.fetch(4, jetray_run=4)
    assert list(map(state_of, run)) == [b"0", None, None, None]
    assert rig.commit(run[2], b"3").startswith("retry: an earlier message")
    rig.send_commit(run[1], b"2", [b"1", b"2"], count=2)
    rig.send_commit(run[2], b"3", [b"3"])
    assert rig.outcomes() == [{"outcome": "committed"}] * 2
    rig.ack(run[3], body="-NAK")
    assert [state_of(got) for got in rig.fetch()] == [b"3"]
    assert rig.stored() == [b"1", b"2", b"3"]


def test_a_refused_commit_is_a_failed_delivery_with_its_reason():
    rig = StatefulGroup("a", max_deliver=1)
    (got,) = rig.fetch()
    assert rig.commit(got, b"1", refusal="no such stream") == "refused: no such stream"
    key = rig.keys()["a"]
    assert (key["state"], key["error"]) == ("parked", "commit refused: no such stream")
    assert (rig.commit(got, b"1"), rig.value("a")) == (ENDED, None)


def test_a_refused_commit_of_a_run_is_not_held_against_its_first_message_once():
    rig = StatefulGroup("aa", max_deliver=1)
    rig.ack(rig.fetch(2, jetray_run=2)[0], body='-NAK {"jetray_spare": true}')
    for state in ("ready", "parked"):
        run = rig.fetch(2, jetray_run=2)
        assert rig.commit(run[1], count=2, refusal="bad") == "refused: bad"
        assert rig.keys()["a"]["state"] == state


def test_a_count_beyond_the_lease_is_refused():
    rig = StatefulGroup("a")
    assert "its count is 2, and the lease has 1" in rig.commit(*rig.fetch(), count=2)


def test_a_message_without_a_key_may_have_outputs_but_no_value():
    rig = StatefulGroup()
    rig.update(subjects=["s.>", "s"])
    rig.publish_all(message("s"))
    assert "has no key" in rig.commit(*rig.fetch(), b"1")
    assert rig.commit(*rig.fetch(), outputs=[b"x"]) == "committed"


def test_a_commit_is_not_answered_before_a_majority_has_it():
    rig = StatefulGroup("a")
    (got,) = rig.fetch()
    rig.world.stalled_disks = set(rig.world.hosts)
    rig.send_commit(got, b"1", [b"x"])
    rig.send_commit(got, b"1", [b"x"])
    rig.world.advance(0.1)
    assert (rig.outcomes(), rig.out.machine.contents.count) == ([], 0)
    rig.world.stalled_disks = set()
    assert rig.outcomes() == [{"outcome": "committed"}] * 2


def test_a_deposed_leader_does_not_refuse_a_lease_that_it_has_not_heard_of():
    rig = StatefulGroup("a")
    (got,) = rig.fetch()
    tokens = got.reply.split(".")
    got.reply = ".".join([*tokens[:8], "2", *tokens[9:]])
    assert rig.commit(got).startswith("retry")


def test_a_forgotten_commit_is_unknown_and_never_refused(monkeypatch):
    monkeypatch.setattr(keyed_state, "REMEMBERED_COMMITS", 2)
    rig = StatefulGroup("abcde")
    deliveries = rig.fetch(5)
    assert {rig.commit(got) for got in deliveries} == {"committed"}
    outcomes = [rig.commit(got).partition(":")[0] for got in deliveries]
    assert outcomes == ["unknown"] * 2 + ["committed"] * 3


@pytest.mark.parametrize(("retention", "outcome"), [("limits", "retry"), ("workqueue", "commit")])
def test_at_the_storage_limit_only_a_stream_that_shrinks_goes_on(retention, outcome):
    rig = StatefulGroup("a", stream={"retention": retention})
    (got,) = rig.fetch()
    rig.world.hosts["a"].set_full(Full(storage=True))
    rig.world.advance(1)
    assert rig.commit(got, b"1").startswith(outcome)
    rig.world.hosts["a"].set_full(Full())
    rig.world.advance(1)
    assert rig.commit(got, b"1") == "committed"


def test_at_the_most_values_only_a_new_key_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 1)
    rig = StatefulGroup()
    rig.handle("a", b"1")
    rig.handle("a", b"2")
    rig.add("b")
    assert "has 1 values" in rig.commit(*rig.fetch(), b"1")


@pytest.mark.parametrize(
    ("block", "kept"),
    [
        (b"NATS/1.0\r\nA: b\r\nA:\r\n\r\n", b"A: b\r\nA:\r\n"),
        (b"NATS/1.0\r\nA: b\r\njetray-state: OTk=\r\n\r\n", b"A: b\r\nJetray-Was-State: OTk=\r\n"),
        (b"NATS/1.0\r\nA: b\rJetray-State: OTk=\r\n Jetray-State : OTk=\r\n\r\n", b""),
        (b"NATS/1.0\r\nA: b\r\n\r\nno colon\nC: d\r\n\r\n", b"A: b\r\nC: d\r\n"),
        (b"NATS/1.0 404 Jetray-State: OTk=\r\nA: \xff\r\n\r\n", "A: \ufffd\r\n".encode()),
        (b"nonsense", b""),
    ],
)
def test_a_publisher_can_neither_forge_nor_hide_a_value(block, kept):
    rig = StatefulGroup()
    rig.handle("a", b"1")
    rig.publish_all(message("s.a", headers=block))
    (got,) = rig.fetch()
    assert got.head == b"NATS/1.0\r\n%bJetray-Key: a\r\nJetray-State: MQ==\r\n\r\n" % kept


def test_a_reset_must_say_where_to():
    rig = StatefulGroup()
    answer = rig.call(rig.await_leader(), "RESET", ["C"])
    assert "needs a sequence" in answer["error"]["description"]


def test_a_refusal_is_not_charged_to_an_earlier_message_whose_commit_is_to_come():
    rig = StatefulGroup("aa", max_deliver=1)
    first, second = rig.fetch(2, jetray_run=2)
    assert rig.commit(second, refusal="bad").startswith("retry")
    assert rig.commit(first) == "committed"
    assert rig.commit(second, refusal="bad") == "refused: bad"
    assert rig.keys()["a"]["sequence"] == 2


def test_at_its_share_of_the_accounts_storage_a_group_takes_only_what_adds_nothing():
    rig = StatefulGroup()
    rig.cut_off("OUT")
    rig.handle("a", bytes(100), max_bytes=100)
    rig.handle("a", bytes(100), [b"first"], max_bytes=100)
    rig.add("ab")
    a, b = rig.fetch(2)
    for got, *effects in [(a, bytes(101)), (b, b""), (a, bytes(100), [b"second"])]:
        assert "retry: the group has its 100 bytes" in rig.commit(got, *effects, max_bytes=100)
    assert rig.commit(a, None, max_bytes=100) == rig.commit(b, b"", max_bytes=100) == "committed"


@pytest.mark.parametrize("metadata", [{}, {KEY: "subject"}])
def test_a_consumer_without_state_refuses_a_commit(metadata):
    rig = Rig()
    rig.create(metadata=metadata)
    rig.fill(1)
    rig.send_ack(*rig.pull(), body="+COMMIT {}", reply="outcome")
    reason = "the consumer has no jetray.group.state"
    assert rig.answers() == [{"outcome": "refused", "reason": reason}]
    assert rig.counts()[1] == 1
    error = rig.call(rig.await_leader(), "STATE.GET", ["C"], {"key": "a"}, family="GROUP")["error"]
    assert ("has no state" if metadata else "not a message group") in error["description"]


@pytest.mark.parametrize(
    ("stream", "config", "cause"),
    [
        ({}, {"durable": False}, "durable name"),
        ({}, {"mem_storage": True}, "file storage"),
        ({"storage": "memory"}, {}, "file storage"),
        ({}, {"inactive_threshold": SECOND}, "never expires"),
        ({"consumer_limits": {"inactive_threshold": SECOND}}, {}, "never expires"),
        ({}, {"metadata": STATE}, f"needs {KEY}"),
        ({}, {"metadata": {KEY: "subject", "jetray.group.state": "yes"}}, "'true' or 'false'"),
    ],
)
def test_a_group_with_state_is_durable_and_on_file(stream, config, cause):
    answer = Rig(**stream).create(**{"metadata": {KEY: "subject", **STATE}, **config})
    assert cause in answer["error"]["description"]


def test_state_is_fixed_at_creation():
    with_state, without = StatefulGroup(), Group(key="tokens:2")
    for rig, other in ((with_state, without), (without, with_state)):
        assert "can not be updated" in rig.create(**other.config_of_group)["error"]["description"]


def test_a_dead_letter_leaves_the_value_and_its_key_moves_on():
    rig = StatefulGroup(more=DEAD, max_deliver=1)
    rig.handle("a", b"1")
    rig.add("aa")
    rig.send_commit(*rig.fetch(), b"2", refusal="too large")
    (letter,) = rig.published()
    assert letter.headers["Jetray-Error"] == "commit refused: too large"
    assert "Jetray-State" not in letter.headers
    rig.ack(letter, body='{"stream":"DEAD","seq":1}')
    assert [state_of(got) for got in rig.fetch()] == [b"1"]
