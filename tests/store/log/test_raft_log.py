import errno

import pytest

from jetray.raft.entry import Entry, EntryKind
from jetray.store.checkpoint.manifest import Checkpoint
from jetray.store.hard_state_file import HardStateFile
from tests.store.model import EVERYTHING, read_log
from tests.store.rig import Rig


def test_a_new_store_touches_nothing():
    rig = Rig()
    assert not rig.disk.step() and not rig.disk.names()
    assert (rig.store.base_index, rig.store.last_index, rig.store.term_at(0)) == (0, 0, 0)


def test_a_commit_is_one_append_one_sync_and_a_mark_in_the_header():
    rig = Rig(zero_ahead_bytes=0)
    for _ in range(2):
        rig.append()
        rig.sync()
    rig.disk.writes.clear()
    rig.disk.synced.clear()
    rig.store.append([Entry(index, 1, EntryKind.COMMAND, b"12345678") for index in (3, 4)])
    rig.sync()
    assert [size for _, _, size in rig.disk.writes] == [80, 128]
    assert rig.disk.synced == rig.disk.named(".log")
    assert rig.store.synced_index == 4


def test_small_appends_seldom_grow_the_file():
    rig, sizes = Rig(segment_bytes=1 << 20, zero_ahead_bytes=1 << 16), set()
    entries = [rig.append(bytes(5000))]
    for _ in range(1000):
        entries.append(rig.append(bytes(100)))
        sizes.add(rig.disk.used_bytes)
    assert len(sizes) < 10
    assert read_log(rig.reopen()) == entries


def test_a_sync_covers_only_what_came_before_it():
    rig = Rig()
    rig.append()
    rig.store.sync(lambda: None)
    rig.append()
    rig.disk.run_pending()
    assert rig.store.synced_index == 1
    assert (rig.reopen().last_index, rig.store.synced_index) == (2, 1)


def test_a_sync_in_flight_does_not_vouch_for_entries_that_replace_its_own():
    rig = Rig()
    for _ in range(5):
        rig.append()
    rig.store.sync(lambda: None)
    rig.store.truncate(3)
    rig.term = 2
    for _ in range(5):
        rig.append()
    rig.disk.run_pending()
    assert rig.store.synced_index == 2


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_entries_stop_at_the_byte_limit_but_give_at_least_one(cache_bytes):
    rig = Rig(cache_bytes=cache_bytes)
    entries = [rig.append(bytes(68)) for _ in range(6)]
    assert rig.store.entries(2, 7, 0) == entries[1:2]
    assert rig.store.entries(2, 7, 399) == entries[1:4]
    assert rig.store.entries(2, 4, EVERYTHING) == entries[1:3]
    for start in (0, 7):
        with pytest.raises(IndexError):
            rig.store.entries(start, 9, EVERYTHING)


def test_a_gap_in_the_indexes_is_refused():
    with pytest.raises(ValueError, match="entry 2 was appended where 1 belongs"):
        Rig().store.append([Entry(2, 1, EntryKind.NOOP, b"")])


def test_a_checkpointed_entry_cannot_be_truncated():
    rig = Rig()
    rig.append()
    rig.save()
    with pytest.raises(ValueError, match="in the checkpoint"):
        rig.store.truncate(1)


def test_a_full_disk_appends_nothing_and_the_log_goes_on_when_there_is_room():
    rig = Rig(reserve_bytes=100)
    first = rig.append()
    assert not rig.store.full
    rig.disk.capacity_bytes = rig.disk.used_bytes + 50
    assert rig.store.full
    with pytest.raises(OSError) as caught:
        rig.store.append([Entry(index, 1, EntryKind.COMMAND, b"refused") for index in (2, 3)])
    assert (caught.value.errno, rig.store.last_index) == (errno.ENOSPC, 1)
    rig.disk.capacity_bytes += 10_000
    second = rig.append()
    assert read_log(rig.reopen()) == [first, second]


def test_a_failed_sync_is_reported_once_and_confirms_nothing():
    rig = Rig()
    rig.disk.sync_error = OSError(errno.EIO, "bad sector")
    for _ in range(2):
        rig.append()
        rig.store.sync(pytest.fail)
    rig.disk.run_pending()
    assert (rig.failures, rig.store.synced_index) == ([rig.disk.sync_error], 0)


def test_what_a_failed_sync_may_have_dropped_is_written_again_on_opening():
    rig = Rig()
    entry = rig.append()
    rig.sync()
    unsynced = rig.append()
    rig.disk.files[rig.disk.named(".log")[0]].pending.pop()  # readable, yet never to be written
    rig.reopen()
    rig.sync()
    rig.disk.lose_power()
    assert read_log(rig.reopen()) == [entry, unsynced]


def test_a_closed_store_calls_nobody_and_changes_nothing():
    rig = Rig()
    rig.append()
    rig.store.sync(pytest.fail)
    rig.store.save_checkpoint(Checkpoint(1, 1, b"", b""), {}, pytest.fail)
    rig.store.close()
    changes = rig.disk.changes
    rig.disk.run_pending()
    assert rig.store.checkpoint is None and rig.disk.changes == changes


def test_other_files_in_the_directory_are_left_alone():
    rig = Rig()
    HardStateFile(rig.disk).save(b"vote", lambda error: None)
    rig.disk.write("lock", 0, b"")
    rig.publish(30)
    rig.remove(range(31))
    rig.save()
    assert {"lock", "vote.a", "vote.b"} <= set(rig.disk.names())
