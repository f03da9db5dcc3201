from itertools import combinations, product

import pytest

from jetray.raft.members import Members
from jetray.raft.votes import VoteGrant, VoteResult, tally_votes
from tests.raft.rig import led_by_1


def test_a_vote_from_a_lost_log_cannot_elect_a_peer_that_missed_a_commit():
    group = led_by_1()
    group.cut = {3}
    group.write(1, "x")
    group.lose_log(2)
    group.cut = {1}
    assert not group.campaign(3)
    assert not group.campaign(2)


def test_a_log_is_intact_again_once_it_equals_the_leaders():
    group = led_by_1()
    group.write(1, "x")
    group.lose_log(2)
    group.slow = {2}
    group.heartbeat(1)
    assert not group[2].hard_state.log_intact
    group.slow = set()
    group.run()
    assert group[2].hard_state.log_intact
    group.cut = {1}
    assert group.campaign(3)


def test_an_ack_from_before_a_loss_is_void():
    group = led_by_1()
    group.cut = {3}
    old_ack = group.write(1, "x")[-1]
    group.lose_log(2)
    group.slow = {2}
    group.heartbeat(1)
    group[1].step(old_ack, group.now_s)
    group.run()
    assert old_ack.match_index == 2
    assert group[1].leader.progress[2].match_index == 0
    assert not group[2].hard_state.log_intact


def test_one_intact_log_of_two_is_enough():
    group = led_by_1(2)
    group.write(1, "x")
    group.lose_log(1)
    assert group.campaign(2)
    assert (group.committed(2), group[2].hard_state.epoch) == (["x"], 0)


def test_a_peer_that_lost_its_log_remembers_who_was_removed():
    group = led_by_1(2)
    group.change(1, [1])
    group.write(1, "x")
    group.lose_log(1)
    assert not group.campaign(2)


def test_a_file_group_waits_when_a_majority_has_lost_its_log():
    group = led_by_1()
    group.lose_log(1)
    group.lose_log(2)
    assert not any(group.campaign(peer) for peer in (1, 2, 3))


def test_a_memory_group_continues_under_a_new_epoch():
    group = led_by_1(in_memory=True)
    group.write(1, "x")
    group.lose_log(1)
    group.lose_log(2)
    assert group.campaign(3)
    assert group.committed(3) == ["x"]
    assert {group[peer].hard_state.epoch for peer in (1, 2, 3)} == {group[3].term}


def test_an_empty_majority_waits_for_the_peer_that_may_have_survived():
    group = led_by_1(in_memory=True)
    group.write(1, "x")
    group.lose_log(1)
    group.lose_log(2)
    group.cut = {3}
    assert not any(group.campaign(peer) for peer in (1, 2, 1, 2))
    assert group[1].awaited_peers == [3]
    group.cut = set()
    assert not group.campaign(1)
    assert group.campaign(3)
    group.heartbeat(3)
    assert group.committed(1) == ["x"]
    assert group[1].awaited_peers == []


def test_a_survivor_that_missed_a_change_of_members_still_leads():
    group = led_by_1(others=[4], in_memory=True)
    group.write(1, "x")
    group.cut = {3, 4}
    group.change(1, [1, 2, 3], [4])
    group.lose_log(1)
    group.lose_log(2)
    group.cut = {4}
    assert not group.campaign(3)
    assert not group.campaign(1)
    assert group.campaign(3)
    group.heartbeat(3)
    assert group.committed(1) == ["x"]
    assert list(group[3].members.learners) == [4]


def test_a_survivor_that_was_abandoned_and_missed_the_new_epoch_must_forget():
    group = led_by_1(in_memory=True)
    group.write(1, "x")
    group.heartbeat(1)
    group.lose_log(1)
    group.lose_log(2)
    group.cut = {3}
    group[1].set_abandoned_peers((3,))
    assert group.campaign(1)
    group.cut = set()
    group.heartbeat(1)
    assert group[3].diverged


@pytest.mark.parametrize("size", range(1, 6))
def test_every_win_without_loss_has_an_intact_voter_in_every_quorum(size):
    members = Members(dict.fromkeys(range(size), "n"))
    wins = 0
    for given in product(VoteGrant, repeat=size):
        if tally_votes(members, members, dict(enumerate(given))) is VoteResult.WON:
            wins += 1
            assert sum(grant >= VoteGrant.LOG_LOST for grant in given) >= members.quorum
            for quorum in combinations(range(size), members.quorum):
                assert any(given[peer] >= VoteGrant.LOG_INTACT for peer in quorum)
    assert wins


def test_peers_with_lost_logs_elect_the_newest_log_under_the_newest_membership():
    group = led_by_1(2, others=[3], in_memory=True)
    group.cut = {2}
    group.change(1, [1, 2], [3])
    group.lose_log(1)
    kept = group.logs[2].all
    group.lose_log(2)
    group.logs[2].append(kept)
    group.cut = set()
    assert not group.campaign(1)
    assert group.campaign(2)
    assert list(group[2].members.learners) == [3]


def test_half_of_an_uncommitted_membership_is_not_enough():
    group = led_by_1(others=[4])
    group.cut = {2, 3}
    group.change(1, [1, 2, 3, 4])
    group.cut = {1, 4}
    assert group.campaign(2)
    group.write(2, "x")
    group.lose_log(2)
    group.cut = {3}
    for peer in (1, 4, 4, 4):
        group.restart(peer)
        assert not group.campaign(peer)
