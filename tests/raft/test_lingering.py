"""Voters that the quorum can do without are sent entries a moment later."""

from math import inf

from msgspec.structs import replace

from jetray.raft.messages import AppendEntries
from tests.raft.rig import LIMITS, led_by_1

LINGER_S = 0.004


def lingering(size=3):
    group = led_by_1(size, limits=replace(LIMITS, linger_s=LINGER_S))
    linger(group)
    return group


def linger(group):
    group.now_s += LINGER_S
    return group.run()


def targets(messages):
    return [each.target for each in messages if isinstance(each, AppendEntries)]


def test_a_quorum_is_sent_entries_at_once_and_the_rest_in_bulk():
    group = lingering(5)
    assert targets(group.write(1, "x") + group.write(1, "y")) == [2, 3, 2, 3]
    assert group.committed(1) == ["x", "y"]
    assert group[1].leader.linger_until_s == group.now_s + LINGER_S
    assert targets(linger(group)) == [4, 5]
    assert group.logs[5].all == group.logs[1].all
    assert group[1].leader.linger_until_s == inf


def test_a_slow_follower_delays_one_write_and_then_loses_its_place():
    group = lingering()
    group.slow = {2}
    group.write(1, "x")
    assert group.committed(1) == []
    linger(group)
    assert group.committed(1) == ["x"]
    group.slow = set()
    group.run()
    assert targets(group.write(1, "y")) == [3]


def test_nobody_is_delayed_in_favour_of_an_unreachable_follower():
    group = lingering()
    group.cut = {2}
    group[1].leader.set_reachable(2, False, group.now_s)
    group.write(1, "x")
    assert group.committed(1) == ["x"]


def test_a_read_turns_to_the_rest_if_the_first_do_not_answer():
    group = lingering()
    leader = group[1].leader
    group.cut = {2}
    round_ = leader.request_read_round()
    group.run()
    assert leader.confirmed_read_round < round_
    linger(group)
    assert leader.confirmed_read_round == round_


def test_followers_with_readers_are_not_delayed():
    group = lingering()
    group[1].set_eager_commit(True)
    group.write(1, "x")
    assert group.committed(3) == ["x"]


def test_a_successor_is_sent_everything_first():
    group = lingering()
    group.write(1, "x")
    group[1].transfer_leadership(3, group.now_s)
    group.run()
    assert group[3].leader is not None
    assert group.committed(3) == ["x"]
