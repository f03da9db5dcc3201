from jetray.raft.messages import Append
from jetray.raft.progress import Mode
from tests.raft.table import LIMITS, led_by_1


def test_an_entry_commits_only_on_the_disks_of_a_majority():
    table = led_by_1()
    table.slow = {1, 3}
    table.write(1, "x")
    assert table.committed(1) == []
    table.slow = {1}
    table.settle()
    assert table.committed(1) == ["x"]


def test_a_deposed_leaders_entries_are_replaced():
    table = led_by_1()
    table.cut = {1}
    table.write(1, "lost", "lost", "lost")
    assert table.campaign(2)
    table.write(2, "kept")
    table.cut = set()
    table.heartbeat(2)
    table.heartbeat(2)
    assert table.logs[1].all == table.logs[2].all
    assert table.committed(1) == ["kept"]


def test_an_older_terms_entry_is_not_committed_by_counting_copies():
    table = led_by_1()
    table.slow = {1, 2, 3}
    table.write(1, "x")
    table.cut = {1}
    assert table.campaign(2)
    for peer in (2, 3):
        table.logs[peer].synced_index = 2
    table.settle()
    assert table[2].leader.progress[3].durable == 2
    assert table.committed(2) == []


def test_a_slow_follower_is_sent_only_a_window():
    table = led_by_1()
    table.slow = {3}
    delivered = table.write(1, *["x" * 50] * 100)
    appends = [each for each in delivered if isinstance(each, Append) and each.target == 3]
    sent_bytes = sum(len(entry.data) for append in appends for entry in append.entries)
    assert 0 < sent_bytes <= LIMITS.in_flight_bytes + LIMITS.append_bytes
    assert len(table.committed(1)) == 100


def test_a_follower_behind_the_base_needs_a_snapshot():
    table = led_by_1()
    table.cut = {3}
    table.write(1, "x", "y")
    table.logs[1].base_index = 3
    table.cut = set()
    table.heartbeat(1)
    assert table[1].leader.progress[3].mode is Mode.SNAPSHOT


def test_a_read_round_is_confirmed_only_by_a_quorum():
    table = led_by_1()
    leader = table[1].leader
    table.cut = {2, 3}
    round_ = leader.next_round()
    table.settle()
    assert leader.confirmed_round < round_
    table.cut = {3}
    table.heartbeat(1)
    assert leader.confirmed_round == round_


def test_followers_hear_of_a_commit_at_once_only_when_prompted():
    table = led_by_1()
    table.write(1, "x")
    assert table.committed(2) == []
    table[1].prompt = True
    table.write(1, "y")
    assert table.committed(2) == ["x", "y"]


def test_a_learner_does_not_count_until_it_is_promoted():
    table = led_by_1(1, others=[2])
    table.cut = {2}
    table.change(1, [1], [2])
    table.write(1, "x")
    assert table.committed(1) == ["x"]
    table.change(1, [1, 2])
    table.write(1, "y")
    assert table.committed(1) == ["x"]
    assert not table[1].may_change_members


def test_a_membership_goes_with_its_entry():
    table = led_by_1(others=[4])
    table.cut = {1}
    table.change(1, [1, 2, 3, 4])
    assert table.campaign(2)
    table.cut = set()
    table.heartbeat(2)
    assert list(table[1].members.voters) == [1, 2, 3]


def test_a_lost_entry_is_sent_again_though_reads_keep_its_follower_answering():
    table = led_by_1()
    table.cut = {2, 3}
    table.write(1, "x")
    table.cut = set()
    for _ in range(12):
        table.now_s += LIMITS.heartbeat_s / 4
        table[1].leader.next_round()
        table.settle()
        table[1].tick(table.now_s)
        table.settle()
    assert table.committed(1) == ["x"]
