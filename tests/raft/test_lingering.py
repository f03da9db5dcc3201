"""Voters that the quorum can do without get the news a moment later."""

from math import inf

from msgspec.structs import replace

from jetray.raft.messages import Append
from tests.raft.table import LIMITS, led_by_1

LINGER_S = 0.004


def lingering(size=3):
    table = led_by_1(size, limits=replace(LIMITS, linger_s=LINGER_S))
    linger(table)
    return table


def linger(table):
    table.now_s += LINGER_S
    return table.settle()


def targets(messages):
    return [each.target for each in messages if isinstance(each, Append)]


def test_a_quorum_hears_at_once_and_the_rest_in_bulk():
    table = lingering(5)
    assert targets(table.write(1, "x") + table.write(1, "y")) == [2, 3, 2, 3]
    assert table.committed(1) == ["x", "y"]
    assert table[1].leader.linger_s == table.now_s + LINGER_S
    assert targets(linger(table)) == [4, 5]
    assert table.logs[5].all == table.logs[1].all
    assert table[1].leader.linger_s == inf


def test_a_slow_follower_delays_one_write_and_then_loses_its_place():
    table = lingering()
    table.slow = {2}
    table.write(1, "x")
    assert table.committed(1) == []
    linger(table)
    assert table.committed(1) == ["x"]
    table.slow = set()
    table.settle()
    assert targets(table.write(1, "y")) == [3]


def test_nobody_is_put_off_in_favour_of_an_unreachable_follower():
    table = lingering()
    table.cut = {2}
    table[1].leader.set_reachable(2, False, table.now_s)
    table.write(1, "x")
    assert table.committed(1) == ["x"]


def test_a_read_turns_to_the_rest_if_the_first_do_not_answer():
    table = lingering()
    leader = table[1].leader
    table.cut = {2}
    round_ = leader.next_round()
    table.settle()
    assert leader.confirmed_round < round_
    linger(table)
    assert leader.confirmed_round == round_


def test_followers_with_readers_are_not_put_off():
    table = lingering()
    table[1].prompt = True
    table.write(1, "x")
    assert table.committed(3) == ["x"]


def test_a_successor_is_sent_everything_first():
    table = lingering()
    table.write(1, "x")
    table[1].hand_over(3, table.now_s)
    table.settle()
    assert table[3].leader is not None
    assert table.committed(3) == ["x"]
