from itertools import combinations, product

import pytest

from jetray.raft.ballot import Grant, Outcome, count
from jetray.raft.members import Members
from tests.raft.table import led_by_1


def test_a_forgetful_vote_cannot_elect_a_peer_that_missed_a_commit():
    table = led_by_1()
    table.cut = {3}
    table.write(1, "x")
    table.forget(2)
    table.cut = {1}
    assert not table.campaign(3)
    assert not table.campaign(2)


def test_a_peer_is_whole_again_once_it_holds_the_leaders_log():
    table = led_by_1()
    table.write(1, "x")
    table.forget(2)
    table.slow = {2}
    table.heartbeat(1)
    assert not table[2].ballot.whole
    table.slow = set()
    table.settle()
    assert table[2].ballot.whole
    table.cut = {1}
    assert table.campaign(3)


def test_an_ack_from_before_a_loss_is_void():
    table = led_by_1()
    table.cut = {3}
    old_ack = table.write(1, "x")[-1]
    table.forget(2)
    table.slow = {2}
    table.heartbeat(1)
    table[1].step(old_ack, table.now_s)
    table.settle()
    assert old_ack.durable == 2
    assert table[1].leader.progress[2].durable == 0
    assert not table[2].ballot.whole


def test_one_whole_peer_of_two_is_enough():
    table = led_by_1(2)
    table.write(1, "x")
    table.forget(1)
    assert table.campaign(2)
    assert (table.committed(2), table[2].ballot.epoch) == (["x"], 0)


def test_a_peer_that_lost_its_log_remembers_who_was_removed():
    table = led_by_1(2)
    table.change(1, [1])
    table.write(1, "x")
    table.forget(1)
    assert not table.campaign(2)


def test_a_file_group_waits_when_a_majority_has_lost_its_log():
    table = led_by_1()
    table.forget(1)
    table.forget(2)
    assert not any(table.campaign(peer) for peer in (1, 2, 3))


def test_a_memory_group_goes_on_under_a_new_epoch():
    table = led_by_1(volatile=True)
    table.write(1, "x")
    table.forget(1)
    table.forget(2)
    assert table.campaign(3)
    assert table.committed(3) == ["x"]
    assert {table[peer].ballot.epoch for peer in (1, 2, 3)} == {table[3].term}


def test_an_empty_majority_waits_for_the_peer_that_may_have_survived():
    table = led_by_1(volatile=True)
    table.write(1, "x")
    table.forget(1)
    table.forget(2)
    table.cut = {3}
    assert not any(table.campaign(peer) for peer in (1, 2, 1, 2))
    assert table[1].awaited == [3]
    table.cut = set()
    assert not table.campaign(1)
    assert table.campaign(3)
    table.heartbeat(3)
    assert table.committed(1) == ["x"]
    assert table[1].awaited == []


def test_a_survivor_that_missed_a_change_of_members_still_leads():
    table = led_by_1(others=[4], volatile=True)
    table.write(1, "x")
    table.cut = {3, 4}
    table.change(1, [1, 2, 3], [4])
    table.forget(1)
    table.forget(2)
    table.cut = {4}
    assert not table.campaign(3)
    assert not table.campaign(1)
    assert table.campaign(3)
    table.heartbeat(3)
    assert table.committed(1) == ["x"]
    assert list(table[3].members.learners) == [4]


def test_a_survivor_that_was_given_up_and_missed_the_new_epoch_must_forget():
    table = led_by_1(volatile=True)
    table.write(1, "x")
    table.heartbeat(1)
    table.forget(1)
    table.forget(2)
    table.cut = {3}
    table[1].given_up = (3,)
    assert table.campaign(1)
    table.cut = set()
    table.heartbeat(1)
    assert table[3].outlived


@pytest.mark.parametrize("size", range(1, 6))
def test_every_win_without_loss_has_a_whole_voter_in_every_quorum(size):
    members = Members(dict.fromkeys(range(size), "n"))
    wins = 0
    for given in product(Grant, repeat=size):
        if count(members, members, dict(enumerate(given))) is Outcome.WON:
            wins += 1
            assert sum(grant >= Grant.FORGETFUL for grant in given) >= members.quorum
            for quorum in combinations(range(size), members.quorum):
                assert any(given[peer] >= Grant.WHOLE for peer in quorum)
    assert wins


def test_forgetful_peers_elect_the_newest_log_under_the_newest_membership():
    table = led_by_1(2, others=[3], volatile=True)
    table.cut = {2}
    table.change(1, [1, 2], [3])
    table.forget(1)
    kept = table.logs[2].all
    table.forget(2)
    table.logs[2].append(kept)
    table.cut = set()
    assert not table.campaign(1)
    assert table.campaign(2)
    assert list(table[2].members.learners) == [3]


def test_half_of_an_uncommitted_membership_is_not_enough():
    table = led_by_1(others=[4])
    table.cut = {2, 3}
    table.change(1, [1, 2, 3, 4])
    table.cut = {1, 4}
    assert table.campaign(2)
    table.write(2, "x")
    table.forget(2)
    table.cut = {3}
    for peer in (1, 4, 4, 4):
        table.restart(peer)
        assert not table.campaign(peer)
