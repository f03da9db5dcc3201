"""Voters that the quorum can do without are sent entries a moment later."""

from math import inf

import pytest
from msgspec.structs import replace

from jetray.raft.limits import LINGER_ENTRIES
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


def test_a_follower_with_readers_is_not_delayed_and_counts_towards_the_quorum():
    group = lingering()
    group[3].set_eager_commit(True)
    group.run()
    assert targets(group.write(1, "x")) == [3]
    assert group.committed(3) == ["x"]


def test_the_delay_grows_with_the_round_trip_up_to_twice_the_retry_interval():
    group, delays_s = lingering(), []
    for round_trip_s in (0.001, 0.004, 0.02, 0.04):
        for _ in range(60):
            group.slow = {2, 3}
            group.write(1, "x")
            group[1].leader.stop_lingering()
            group.run()
            group.now_s += round_trip_s
            group.slow = set()
            group.run()
        group.write(1, "y")
        delays_s.append(group[1].leader.linger_until_s - group.now_s)
    assert delays_s == pytest.approx([0.032, 0.05, 0.16, 0.2], rel=0.01)


def test_only_one_write_waits_out_the_delay_while_the_leaders_own_disk_is_stuck():
    group = lingering()
    group.slow = {1}
    group.write(1, "x")
    linger(group)
    group.write(1, "y")
    assert group.committed(1) == ["x", "y"]


def test_only_one_write_waits_out_the_delay_while_a_follower_with_readers_is_stuck():
    group = lingering()
    group[3].set_eager_commit(True)
    group.run()
    group.slow = {3}
    group.write(1, "x")
    linger(group)
    group.write(1, "y")
    assert group.committed(1) == ["x", "y"]
    group.slow = set()
    group.run()
    assert targets(group.write(1, "z")) == [3]


@pytest.mark.parametrize(("append_bytes", "delayed"), [(1 << 20, LINGER_ENTRIES), (10, 9)])
def test_the_delay_ends_before_the_entries_leave_the_cache(append_bytes, delayed):
    group = led_by_1(limits=replace(LIMITS, linger_s=LINGER_S, append_bytes=append_bytes))
    linger(group)
    sent = [targets(group.write(1, "x")) for _ in range(delayed + 1)]
    assert sent == [[2]] * delayed + [[2, 3]]


def probed(group):
    group[1].leader.tick(group.now_s)
    return targets(group.run())


def test_a_follower_is_not_probed_for_entries_that_it_was_not_sent_or_was_sent_just_now():
    group = lingering()
    group.now_s += LIMITS.retry_interval_s
    group.write(1, "x")
    assert probed(group) == []
    group.slow = {3}
    assert targets(linger(group)) == [3]
    assert probed(group) == []
    group.now_s += LIMITS.retry_interval_s
    assert 3 in probed(group)


def test_a_successor_is_sent_everything_first():
    group = lingering()
    group.write(1, "x")
    group[1].transfer_leadership(3, group.now_s)
    group.run()
    assert group[3].leader is not None
    assert group.committed(3) == ["x"]
