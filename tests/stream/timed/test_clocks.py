"""Wall clocks that jump, start wrong or are corrected never make anything expire early."""

from functools import partial

import pytest
from msgspec.structs import replace

from jetray.protocol.api.api_json import format_time
from jetray.replica.limits import Limits
from jetray.wire.envelope import Channel
from tests.consumer import rig as consumers
from tests.replica.harness import World
from tests.stream import rig as rigs
from tests.stream.rig import ID, SECOND, StreamRig, message
from tests.stream.test_recovery import OFTEN

HOUR = 3600
WRONG = 48 * HOUR
DAY_NS = 24 * HOUR * SECOND
HOLD = 5
TTL = "Nats-TTL"


def start(monkeypatch, errors, replicas=3, **config):
    """A stream whose nodes' clocks are wrong from the start, by `errors`."""

    def world(machines, seed, limits):
        made = World(machines, seed, limits)
        for node, error_s in errors.items():
            made.set_clock(error_s, node)
        return made

    monkeypatch.setattr(rigs, "World", world)
    limits = Limits(clock_hold_s=HOLD, store=OFTEN.store)
    return StreamRig(replicas, driver_limits=limits, **{"max_age": DAY_NS, **config})


@pytest.fixture
def stream(monkeypatch):
    return partial(start, monkeypatch)


def stamp_error_s(rig, **fields):
    """Publish, and return how far the message's time is from the true time."""
    seq = rig.publish(**fields)["seq"]
    return round((rig.machine.contents.messages.time_of(seq) - rig.world.now.wall_ns) / 1e9, 2)


def fill(rig, count=100, **fields):
    rig.publish_all(*[message(f"s.{n}", **fields) for n in range(count)])


def test_one_second_of_a_wrong_clock_on_the_leader_changes_nothing(caplog):
    rig = StreamRig(max_age=DAY_NS)
    fill(rig)
    leader = rig.world.leader("S")
    rig.world.set_clock(WRONG, leader)
    assert stamp_error_s(rig) == 0
    rig.world.advance(1)
    rig.world.set_clock(0, leader)
    assert stamp_error_s(rig) == 0
    rig.world.advance(120)
    assert len(rig.live()) == 102
    assert "this host's clock has jumped by +172800.0 s" in caplog.text
    assert "this host's clock is back" in caplog.text


@pytest.mark.parametrize("error_s", [WRONG, -WRONG])
@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_a_short_jump_of_every_clock_is_ignored(stream, replicas, error_s):
    rig = stream({}, replicas)
    fill(rig)
    rig.world.advance(1)
    rig.world.set_clock(error_s)
    rig.world.advance(HOLD - 1)
    assert stamp_error_s(rig) == 0
    rig.world.set_clock(0)
    rig.world.advance(3 * HOLD)
    assert len(rig.live()) == 101


@pytest.mark.parametrize("error_s", [WRONG, -WRONG])
@pytest.mark.parametrize(("replicas", "wrong"), [(2, "a"), (2, "b"), (3, "a"), (3, "b"), (5, "ab")])
def test_a_minority_of_clocks_may_stay_wrong_under_any_leader(
    stream, caplog, replicas, wrong, error_s
):
    rig = stream({}, replicas, allow_msg_ttl=True)
    fill(rig)
    rig.world.advance(1)
    rig.world.set_clock(error_s, *wrong)
    rig.world.advance(2 * HOLD)
    for node in "bab":
        if node != rig.world.leader("S"):
            rig.api("LEADER.STEPDOWN", placement={"preferred": f"node-{node}"})
            rig.world.until(lambda node=node: rig.world.leader("S") == node)
            rig.wait_for_leader()
        assert stamp_error_s(rig, headers={TTL: 2}) == 0
        rig.world.advance(1.5)
        assert len(rig.live()) == 101
        rig.world.advance(0.5)
        assert len(rig.live()) == 100
    side = "ahead of" if error_s > 0 else "behind"
    assert f"the clock of node-{wrong[0]} is 172800.0 s {side} this host's" in caplog.text


@pytest.mark.parametrize("error_s", [WRONG, -WRONG])
def test_a_leader_that_starts_with_a_wrong_clock_uses_the_others(stream, error_s):
    rig = stream({"a": error_s})
    assert rig.world.leader("S") == "a"
    assert stamp_error_s(rig) == 0
    for seq in range(2, 8):
        rig.restart_all()
        assert (stamp_error_s(rig), len(rig.live())) == (0, seq)


@pytest.mark.parametrize("error_s", [WRONG, -WRONG])
def test_a_wrong_clock_is_outvoted_by_a_leader_that_has_died(stream, error_s):
    rig = stream({"b": error_s})
    fill(rig)
    rig.world.advance(1)
    rig.world.crash("a")
    rig.wait_for_leader()
    rig.world.advance(2 * HOLD)
    assert (stamp_error_s(rig), len(rig.live())) == (0, 101)


@pytest.mark.parametrize("error_s", [WRONG, -WRONG])
@pytest.mark.parametrize("wrong", "ab")
def test_two_clocks_that_start_apart_stamp_by_the_later_and_expire_by_the_earlier(
    stream, wrong, error_s
):
    rig = stream({}, 2)
    fill(rig)
    rig.world.set_clock(error_s, wrong)
    rig.restart_all()
    assert stamp_error_s(rig) == max(error_s, 0)
    rig.world.advance(3 * HOLD)
    rig.world.set_clock(0)
    rig.world.advance(3 * HOLD)
    assert (stamp_error_s(rig), len(rig.live())) == (0, 102)


def test_stamps_are_true_as_soon_as_two_clocks_that_started_apart_agree(stream):
    rig = stream({}, 2)
    rig.world.set_clock(WRONG, "a")
    rig.restart_all()
    assert stamp_error_s(rig) == WRONG
    rig.world.set_clock(0)
    rig.world.advance(1.8 * HOLD)
    assert stamp_error_s(rig) == 0


def test_slow_heartbeats_do_not_look_like_skew(stream, caplog):
    rig, late = stream({}), []
    rig.world.advance(1)
    rig.world.drop = lambda envelope: (
        envelope.channel == Channel.HEARTBEAT and not late.append(envelope)
    )
    rig.world.advance(1.3)
    rig.world.drop = lambda envelope: False
    for envelope in late[:4]:
        rig.world.send(envelope)
    rig.world.run()
    assert stamp_error_s(rig) == 0
    assert "clock" not in caplog.text


def test_the_duplicate_window_and_schedules_ignore_a_wrong_leader(stream):
    rig = stream({}, allow_msg_schedules=True)
    due = format_time(rig.world.now.wall_ns + 30 * SECOND)
    rig.publish(headers={ID: "once"})
    rig.publish("s.plan", headers={"Nats-Schedule": f"@at {due}", "Nats-Schedule-Target": "s.out"})
    rig.world.set_clock(WRONG, rig.world.leader("S"))
    rig.world.advance(2 * HOLD)
    rig.update(duplicate_window=200 * SECOND)
    assert rig.publish(headers={ID: "once"})["duplicate"]
    assert rig.live() == [1, 2]
    rig.world.advance(21)
    assert rig.live() == [1, 3]


@pytest.mark.parametrize("fault", ["", "fail_over", "restart_all"])
@pytest.mark.parametrize("replicas", [1, 3])
def test_a_lasting_step_forward_is_followed_and_spares_what_came_meanwhile(stream, replicas, fault):
    rig = stream({}, replicas, allow_msg_ttl=True, max_age=60 * SECOND)
    fill(rig)
    rig.world.advance(2 * HOLD)
    rig.world.set_clock(WRONG)
    rig.world.advance(1)
    rig.publish_all(message(headers={ID: "once"}), message(headers={TTL: 20}))
    rig.world.advance(HOLD + 1)
    if fault:
        rig.restart_all() if replicas == 1 else getattr(rig, fault)()
    assert rig.live() == [101, 102]
    assert rig.publish(headers={ID: "once"})["duplicate"]
    assert stamp_error_s(rig) == WRONG
    rig.world.advance(12)
    assert rig.live() == [101, 102, 103]
    rig.world.advance(10)
    assert rig.live() == [101, 103]
    rig.world.advance(40)
    assert rig.live() == []
    assert "duplicate" not in rig.publish(headers={ID: "once"})


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_clock_that_keeps_stepping_after_a_night_asleep_is_followed(stream, replicas):
    rig = stream({}, replicas, max_age=HOUR * SECOND)
    fill(rig)
    rig.world.advance(2 * HOLD)
    for step_s in range(8):
        rig.world.set_clock(8 * HOUR + step_s)
        rig.world.advance(HOLD / 2)
    assert rig.live() == []
    assert stamp_error_s(rig) >= 8 * HOUR + 2
    rig.world.advance(3 * HOLD)
    assert (stamp_error_s(rig), rig.live()) == (8 * HOUR + 7, [101, 102])


def test_a_short_jump_at_the_end_of_a_lasting_one_is_ignored(stream):
    rig = stream({}, 1)
    fill(rig)
    rig.world.set_clock(2)
    rig.publish()
    rig.world.advance(HOLD - 1)
    rig.world.set_clock(WRONG)
    rig.world.advance(HOLD - 1)
    rig.world.set_clock(2)
    rig.world.advance(2 * HOLD)
    assert (stamp_error_s(rig), len(rig.live())) == (2, 102)


@pytest.mark.parametrize("headers", [{}, {TTL: 20}])
def test_a_consumer_gets_what_was_stored_while_a_step_was_held(monkeypatch, headers):
    limits = Limits(clock_hold_s=HOLD)
    monkeypatch.setattr(rigs, "World", lambda machines, seed, _: World(machines, seed, limits))
    rig = consumers.Rig(max_age=60 * SECOND, allow_msg_ttl=True)
    rig.create()
    rig.world.set_clock(WRONG)
    rig.publish(headers=headers)
    rig.world.advance(HOLD + 2)
    assert stamp_error_s(rig) == WRONG
    assert consumers.summary(rig.pull(5)) == [1, 2]


def test_a_step_forward_is_logged_by_a_leader_elected_just_as_it_is_followed(stream):
    rig = stream({})
    rig.world.set_clock(WRONG)
    rig.world.advance(HOLD - 1)
    rig.publish()
    rig.world.isolated = {rig.world.leader("S")}
    rig.world.advance(5)
    rig.world.isolated = set()
    rig.world.advance(3)
    assert (rig.live(), stamp_error_s(rig)) == ([1], WRONG)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("replicas", [1, 3])
def test_a_lasting_step_back_is_followed_by_new_messages(stream, replicas, restart):
    ahead = dict.fromkeys("abc", WRONG)
    rig = stream(ahead, replicas, max_age=20 * SECOND, allow_msg_schedules=True)
    rig.update(duplicate_window=10 * SECOND)
    rig.publish(headers={ID: "ahead"}, payload=bytes(5000))
    rig.publish("s.plan", headers={"Nats-Schedule": "@every 40s", "Nats-Schedule-Target": "s.out"})
    rig.world.set_clock(0)
    if restart:
        rig.restart_all()
    rig.world.advance(HOLD + 2)
    began = format_time(rig.world.now.wall_ns)
    assert stamp_error_s(rig, headers={ID: "after"}, payload=bytes(5000)) == 0
    rig.restart_all()
    assert stamp_error_s(rig) == 0
    assert rig.publish(headers={ID: "after"})["duplicate"]
    rig.world.advance(21)
    assert rig.live() == [1, 2]
    assert rig.publish(headers={ID: "ahead"}) == {"stream": "S", "seq": 5}
    rig.world.advance(18)
    assert rig.api("MSG.GET", last_by_subj="s.out")["message"]["seq"] == 6
    rig.api("PURGE", seq=3)
    assert rig.api("MSG.GET", start_time=began)["message"]["seq"] == 5


def test_a_follower_that_learns_late_of_a_step_back_hides_no_new_message(stream):
    rig = stream(dict.fromkeys("abc", WRONG), max_age=20 * SECOND)
    rig.publish()
    rig.world.set_clock(0)
    rig.world.advance(HOLD - 0.5)
    rig.world.drop = lambda envelope: (
        envelope.channel == Channel.HEARTBEAT and envelope.to.node == "b"
    )
    rig.world.until(lambda: rig.machine.state.clock_changes.logged)
    rig.publish()
    rig.world.advance(0.2)
    follower = rig.world.machine("S", "b").contents
    assert (list(follower.live), list(follower.expired())) == ([1, 2], [])
    assert rig.world.replica("S", "b").driver.context.clock_step is None
    rig.world.drop = lambda envelope: False
    rig.world.advance(1)
    rig.api("LEADER.STEPDOWN", placement={"preferred": "node-b"})
    rig.world.advance(21)
    assert (rig.world.leader("S"), rig.live()) == ("b", [1])


@pytest.mark.parametrize("wrong_for_s", [1, 6 * HOLD])
def test_a_lone_replica_that_boots_with_a_clock_far_behind_loses_nothing(stream, wrong_for_s):
    rig = stream({}, 1)
    fill(rig)
    rig.world.set_clock(-50 * 365 * 24 * HOUR)
    rig.restart_all()
    for _ in range(3):
        rig.publish()
        rig.world.advance(wrong_for_s / 3)
    rig.world.set_clock(0)
    rig.world.advance(3 * HOLD)
    assert (stamp_error_s(rig), len(rig.live())) == (0, 104)


def test_a_wrong_clock_adds_no_envelopes_to_idle_groups(stream):
    counts = []
    for errors in ({}, {"a": WRONG}):
        rig = stream(errors)
        rig.world.advance(2)
        before = rig.world.sent
        rig.world.advance(4)
        counts.append(rig.world.sent - before)
    assert counts[0] == counts[1]


def move(rig, nodes):
    """Assign the stream to these nodes, and return its voters and what it then waits for."""
    before = rig.world.assignments["S"]
    peers = {node: "abcde".index(node) + 1 for node in nodes}
    rig.world.start(replace(before, revision=before.revision + 1, peers=peers, converged=False))
    rig.world.advance(0.9)
    return placement(rig)


def placement(rig):
    driver = rig.world.replica("S", rig.world.leader("S")).driver
    return "".join(
        sorted(driver.raft.members.voters.values())
    ), driver.context.reconfigurer.pending_step


@pytest.mark.parametrize(
    ("replicas", "wrong", "wanted", "meanwhile"),
    [(1, "b", "b", "ab"), (3, "a", "a", "ab"), (3, "b", "b", "ab"), (5, "ab", "abc", "abce")],
)
@pytest.mark.parametrize("by_ttl", [False, True])
def test_a_stream_is_not_left_to_clocks_that_are_ahead(
    stream, by_ttl, replicas, wrong, wanted, meanwhile
):
    config = {"max_age": 0, "allow_msg_ttl": True} if by_ttl else {}
    rig = stream(dict.fromkeys(wrong, WRONG), replicas, **config)
    fill(rig, headers={TTL: 24 * HOUR} if by_ttl else {})
    move(rig, wanted)
    rig.world.advance(3 * HOLD)
    voters, step = placement(rig)
    assert (voters, step.type) == (meanwhile, "blocked")
    assert step.description.endswith("ahead on " + ", ".join(f"node-{node}" for node in wrong))
    assert (stamp_error_s(rig), rig.state()["messages"]) == (0, 101)
    rig.world.set_clock(0)
    rig.world.advance(3 * HOLD)
    assert placement(rig) == (wanted, None)
    assert (stamp_error_s(rig), rig.state()["messages"]) == (0, 102)


@pytest.mark.parametrize(
    ("error_s", "max_age"), [(0, DAY_NS), (50, DAY_NS), (-WRONG, DAY_NS), (WRONG, 0)]
)
def test_a_move_that_expires_nothing_early_waits_for_no_clock(stream, error_s, max_age):
    rig = stream({"b": error_s}, 1, max_age=max_age)
    fill(rig)
    assert move(rig, "b") == ("b", None)
    assert rig.state()["messages"] == 100
