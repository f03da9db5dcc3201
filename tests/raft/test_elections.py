from math import inf

from jetray.raft.messages import RequestVote
from jetray.raft.votes import VoteGrant
from tests.raft.rig import LIMITS, RaftGroup, led_by_1


def test_a_group_of_one_leads_at_once():
    group = RaftGroup([1])
    group[1].tick(0.0)
    group.write(1, "x")
    assert group.committed(1) == ["x"]


def test_a_peer_votes_once_in_a_term_even_across_a_restart():
    group = RaftGroup([1, 2, 3])
    group[3].step(RequestVote(1, 3, 1, False, (0, 0), (0, 0)), 0.0)
    assert group[3].outbox[-1].grant == VoteGrant.SAME_MEMBERSHIP
    group.restart(3)
    group[3].step(RequestVote(2, 3, 1, False, (0, 0), (0, 0)), 0.0)
    assert group[3].outbox[-1].grant == VoteGrant.REFUSED


def test_a_peer_that_lacks_a_committed_entry_cannot_win():
    group = led_by_1()
    group.cut = {3}
    group.write(1, "x")
    group.cut = {1}
    assert not group.campaign(3)
    assert group.campaign(2)
    assert group.committed(2) == ["x"]


def test_a_cut_off_peer_does_not_raise_its_term_or_disturb_on_return():
    group = led_by_1()
    group.cut = {3}
    for _ in range(5):
        group.campaign(3)
    assert group[3].term == 1
    group.cut = set()
    group[2].set_leader_alive(True, group.now_s)
    assert not group.campaign(3)
    assert (group[1].leader is not None, group[3].leader_id) == (True, 1)


def test_a_leader_without_a_quorum_steps_down():
    group = led_by_1()
    group.cut = {2, 3}
    group.write(1, "x")
    for _ in range(7):
        group.heartbeat(1)
    assert group[1].leader is None


def test_an_idle_group_sets_no_timer_until_the_leader_is_no_longer_known_alive():
    group = led_by_1()
    group[2].set_leader_alive(True, group.now_s)
    for _ in range(2):
        group.heartbeat(1)
    assert group[1].deadline_s == group[2].deadline_s == inf
    group[2].set_leader_alive(False, group.now_s)
    assert group[2].deadline_s <= group.now_s + LIMITS.election_backoff_s


def test_a_leadership_transfer_needs_no_timeout():
    group = led_by_1()
    group.write(1, "x")
    group[3].set_leader_alive(True, group.now_s)
    group[1].transfer_leadership(2, group.now_s)
    group.run()
    assert group[1].leader_id == group[3].leader_id == 2


def test_an_unelectable_peer_votes_but_neither_campaigns_nor_succeeds():
    group = led_by_1()
    group[2].set_electable(False, group.now_s)
    group.run()
    assert group[1].transfer_targets(group.now_s) == [3]
    group.cut = {1}
    assert not group.campaign(2)
    assert group.campaign(3)
