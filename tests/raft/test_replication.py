from jetray.raft.messages import AppendEntries
from jetray.raft.progress import ProgressState
from tests.raft.rig import LIMITS, led_by_1


def test_an_entry_commits_only_on_the_disks_of_a_majority():
    group = led_by_1()
    group.slow = {1, 3}
    group.write(1, "x")
    assert group.committed(1) == []
    group.slow = {1}
    group.run()
    assert group.committed(1) == ["x"]


def test_a_deposed_leaders_entries_are_replaced():
    group = led_by_1()
    group.cut = {1}
    group.write(1, "lost", "lost", "lost")
    assert group.campaign(2)
    group.write(2, "kept")
    group.cut = set()
    group.heartbeat(2)
    group.heartbeat(2)
    assert group.logs[1].all == group.logs[2].all
    assert group.committed(1) == ["kept"]


def test_an_older_terms_entry_is_not_committed_by_counting_copies():
    group = led_by_1()
    group.slow = {1, 2, 3}
    group.write(1, "x")
    group.cut = {1}
    assert group.campaign(2)
    for peer in (2, 3):
        group.logs[peer].synced_index = 2
    group.run()
    assert group[2].leader.progress[3].match_index == 2
    assert group.committed(2) == []


def test_a_slow_follower_is_sent_only_a_window():
    group = led_by_1()
    group.slow = {3}
    delivered = group.write(1, *["x" * 50] * 100)
    appends = [each for each in delivered if isinstance(each, AppendEntries) and each.target == 3]
    sent_bytes = sum(len(entry.data) for append in appends for entry in append.entries)
    assert 0 < sent_bytes <= LIMITS.in_flight_bytes + LIMITS.append_bytes
    assert len(group.committed(1)) == 100


def test_a_follower_behind_the_base_needs_a_snapshot():
    group = led_by_1()
    group.cut = {3}
    group.write(1, "x", "y")
    group.logs[1].base_index = 3
    group.cut = set()
    group.heartbeat(1)
    assert group[1].leader.progress[3].state is ProgressState.SNAPSHOT


def test_a_read_round_is_confirmed_only_by_a_quorum():
    group = led_by_1()
    leader = group[1].leader
    group.cut = {2, 3}
    round_ = leader.request_read_round()
    group.run()
    assert leader.confirmed_read_round < round_
    group.cut = {3}
    group.heartbeat(1)
    assert leader.confirmed_read_round == round_


def test_followers_learn_of_a_commit_at_once_only_with_eager_commit():
    group = led_by_1()
    group.write(1, "x")
    assert group.committed(2) == []
    group[2].set_eager_commit(True)
    group.run()
    assert group.committed(2) == ["x"]
    group.write(1, "y")
    assert (group.committed(2), group.committed(3)) == (["x", "y"], ["x"])


def test_a_learner_does_not_count_until_it_is_promoted():
    group = led_by_1(1, others=[2])
    group.cut = {2}
    group.change(1, [1], [2])
    group.write(1, "x")
    assert group.committed(1) == ["x"]
    group.change(1, [1, 2])
    group.write(1, "y")
    assert group.committed(1) == ["x"]
    assert not group[1].may_change_members


def test_a_membership_goes_with_its_entry():
    group = led_by_1(others=[4])
    group.cut = {1}
    group.change(1, [1, 2, 3, 4])
    assert group.campaign(2)
    group.cut = set()
    group.heartbeat(2)
    assert list(group[1].members.voters) == [1, 2, 3]


def test_a_lost_entry_is_sent_again_though_reads_keep_its_follower_answering():
    group = led_by_1()
    group.cut = {2, 3}
    group.write(1, "x")
    group.cut = set()
    for _ in range(12):
        group.now_s += LIMITS.retry_interval_s / 4
        group[1].leader.request_read_round()
        group.run()
        group[1].tick(group.now_s)
        group.run()
    assert group.committed(1) == ["x"]
