from math import inf

from jetray.raft.ballot import Grant
from jetray.raft.messages import AskVote
from tests.raft.table import LIMITS, Table, led_by_1


def test_a_group_of_one_leads_at_once():
    table = Table([1])
    table[1].tick(0.0)
    table.write(1, "x")
    assert table.committed(1) == ["x"]


def test_a_peer_votes_once_in_a_term_even_across_a_restart():
    table = Table([1, 2, 3])
    table[3].step(AskVote(1, 3, 1, False, (0, 0), (0, 0)), 0.0)
    assert table[3].outbox[-1].grant == Grant.INFORMED
    table.restart(3)
    table[3].step(AskVote(2, 3, 1, False, (0, 0), (0, 0)), 0.0)
    assert table[3].outbox[-1].grant == Grant.REFUSED


def test_a_peer_that_lacks_a_committed_entry_cannot_win():
    table = led_by_1()
    table.cut = {3}
    table.write(1, "x")
    table.cut = {1}
    assert not table.campaign(3)
    assert table.campaign(2)
    assert table.committed(2) == ["x"]


def test_a_cut_off_peer_does_not_raise_its_term_or_disturb_on_return():
    table = led_by_1()
    table.cut = {3}
    for _ in range(5):
        table.campaign(3)
    assert table[3].term == 1
    table.cut = set()
    table[2].set_vouched(True, table.now_s)
    assert not table.campaign(3)
    assert (table[1].leader is not None, table[3].leader_id) == (True, 1)


def test_a_leader_without_a_quorum_steps_down():
    table = led_by_1()
    table.cut = {2, 3}
    table.write(1, "x")
    for _ in range(7):
        table.heartbeat(1)
    assert table[1].leader is None


def test_an_idle_group_sets_no_timer_until_the_leader_is_no_longer_vouched_for():
    table = led_by_1()
    table[2].set_vouched(True, table.now_s)
    for _ in range(2):
        table.heartbeat(1)
    assert table[1].deadline_s == table[2].deadline_s == inf
    table[2].set_vouched(False, table.now_s)
    assert table[2].deadline_s <= table.now_s + LIMITS.campaign_s


def test_a_hand_over_needs_no_timeout():
    table = led_by_1()
    table.write(1, "x")
    table[3].set_vouched(True, table.now_s)
    table[1].hand_over(2, table.now_s)
    table.settle()
    assert table[1].leader_id == table[3].leader_id == 2


def test_an_ineligible_peer_votes_but_neither_stands_nor_succeeds():
    table = led_by_1()
    table[2].set_eligible(False, table.now_s)
    table.settle()
    assert table[1].successors(table.now_s) == [3]
    table.cut = {1}
    assert not table.campaign(2)
    assert table.campaign(3)
