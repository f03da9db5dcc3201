import errno
from contextlib import suppress

import pytest

from jetray.store.errors import Damaged
from jetray.store.hard_state_file import HardStateFile
from tests.store.fragile_disk import Died, FragileDisk


def saved(*values):
    disk = FragileDisk()
    votes = HardStateFile(disk)
    for value in values:
        votes.save(value, lambda error: None)
        disk.run_pending()
    return disk, votes


def test_a_new_directory_has_no_vote_and_is_left_alone():
    disk, votes = saved()
    assert (votes.data, disk.names()) == (None, [])


@pytest.mark.parametrize("seed", range(150))
def test_no_crash_or_fault_rolls_back_a_confirmed_vote(seed):
    disk, confirmed, given = FragileDisk(seed), [0], 0
    random = disk.random
    for _ in range(10):
        disk.dies_at = disk.changes + random.randrange(8)
        with suppress(Died):
            votes = HardStateFile(disk)
            assert confirmed[-1] <= int(votes.data or 0) <= given
            for _ in range(random.randrange(20)):
                disk.sync_error = OSError(errno.EIO, "bad") if random.random() < 0.1 else None
                if random.random() < 0.3:
                    given += 1
                    votes.save(
                        b" " * random.randrange(9) + b"%d" % given,
                        lambda error, value=given: error or confirmed.append(value),
                    )
                else:
                    disk.step()
        random.choice([disk.kill, disk.lose_power])()
    assert confirmed == sorted(confirmed)


@pytest.mark.parametrize("name", ["vote.a", "vote.b"])
@pytest.mark.parametrize("harm", ["flip", "cut", "lose"])
def test_one_bad_copy_loses_nothing_and_is_repaired(name, harm):
    for offset in range(saved(b"old", b"new")[0].size(name)):
        disk, _ = saved(b"old", b"new")
        disk.lose(name) if harm == "lose" else getattr(disk, harm)(name, offset)
        assert HardStateFile(disk).data == b"new"
        disk.run_pending()
        disk.lose_power()
        disk.lose("vote.a" if name == "vote.b" else "vote.b")
        assert HardStateFile(disk).data == b"new"


def test_two_bad_copies_are_damage_and_never_an_older_vote():
    disk, _ = saved(b"old", b"new")
    disk.flip("vote.a", 30)
    disk.flip("vote.b", 31)
    with pytest.raises(Damaged):
        HardStateFile(disk)


def test_overlapping_saves_finish_in_order_and_share_a_write():
    disk, votes = saved(b"0")
    disk.synced.clear()
    finished = []
    for value in b"1234":
        votes.save(bytes([value]), lambda error, value=value: finished.append((value, error)))
    assert not finished
    disk.run_pending()
    assert finished == [(value, None) for value in b"1234"]
    assert disk.synced == ["vote.a", "vote.b"] * 2
    assert HardStateFile(disk).data == b"4"


def test_a_full_disk_takes_a_vote_of_the_same_size_and_reports_a_larger_one():
    disk, votes = saved(b"1")
    disk.capacity_bytes, results = 0, []
    for value in (b"2", b"too long"):
        votes.save(value, results.append)
        disk.run_pending()
    assert results[0] is None and results[1].errno == errno.ENOSPC
    assert HardStateFile(disk).data == b"2"


def test_nothing_is_written_or_confirmed_after_close():
    disk, votes = saved(b"1")
    votes.save(b"2", pytest.fail)
    votes.close()
    changes = disk.changes
    disk.run_pending()
    assert disk.changes == changes
