from random import Random

import pytest

from jetray.store.checkpoint.manifest import Checkpoint
from tests.store.rig import Rig, payload


def test_a_part_is_made_and_written_once_and_goes_with_its_last_checkpoint():
    rig = Rig()
    rig.append()
    rig.save({"old": lambda: b"old part", "kept": lambda: b"kept part"})
    rig.reopen()
    rig.append()
    rig.save({"kept": pytest.fail, "new": lambda: b"new part"})
    assert rig.reopen().read_parts() == {"kept": b"kept part", "new": b"new part"}
    assert not rig.disk.holding(b"old part")


def test_a_checkpoint_has_the_messages_of_the_moment_it_was_asked_for():
    rig = Rig()
    rig.publish(3)
    rig.store.save_checkpoint(Checkpoint(3, 1, b"", b""), {}, lambda: None)
    rig.messages.remove(1)
    rig.publish(1)
    assert rig.store.checkpoint is None
    rig.disk.run_pending()
    assert list(rig.reopen().messages.live) == [1, 2, 3]
    assert rig.store.last_index == 4


@pytest.mark.parametrize(
    ("limits", "work"),
    [
        ({"checkpoint_entries": 5}, lambda rig: rig.append(b"")),
        ({"checkpoint_bytes": 640}, lambda rig: rig.publish(1)),
    ],
)
def test_a_checkpoint_is_due_by_entries_or_by_bytes_and_not_while_one_is_saved(limits, work):
    rig = Rig(**limits)
    for _ in range(5):
        assert not rig.store.checkpoint_due
        work(rig)
    assert rig.store.checkpoint_due and rig.reopen().checkpoint_due
    rig.store.save_checkpoint(Checkpoint(0, 0, b"", b""), {}, lambda: None)
    for _ in range(9):
        work(rig)
    assert not rig.store.checkpoint_due
    rig.disk.run_pending()
    assert rig.store.checkpoint_due


def test_a_large_state_is_saved_less_often():
    rig = Rig()
    rig.append()
    rig.save(state=bytes(100_000))
    rig.publish(100)
    assert not rig.store.checkpoint_due


def test_a_purge_makes_a_checkpoint_due_and_that_frees_the_disk():
    rig = Rig()
    rig.publish(100)
    rig.save()
    assert not rig.store.checkpoint_due
    rig.remove(range(101))
    assert rig.store.checkpoint_due and rig.disk.used_bytes > 10_000
    rig.save()
    assert rig.disk.used_bytes < 1000 and rig.store.base_index == 100


def test_a_smaller_purge_is_reclaimed_when_writes_pause():
    rig = Rig()
    rig.publish(2)
    rig.remove([1, 2])
    assert not rig.store.checkpoint_due
    rig.store.on_idle()
    assert rig.store.checkpoint_due


def test_a_log_of_live_messages_is_never_copied_or_shortened():
    rig = Rig()
    for _ in range(10):
        rig.publish(10, each=4)
        rig.save()
    assert rig.store.base_index == 0 and not rig.disk.named(".msg")


@pytest.mark.parametrize("order", ["oldest", "newest", "random"])
def test_a_queue_with_a_stuck_message_takes_bounded_disk_and_bounded_copying(order):
    rig = Rig(segment_bytes=8000, checkpoint_bytes=16_000, checkpoint_entries=1000)
    random, jobs, rounds = Random(1), 400, 1500
    rig.publish(jobs // 4, each=4)
    for _ in range(rounds):
        rig.publish(1, each=4)
        waiting = list(rig.messages.live)[1:]
        choices = {"oldest": waiting[:4], "newest": waiting[-5:-1]}
        rig.remove(choices.get(order) or random.sample(waiting, 4))
        if rig.store.checkpoint_due:
            rig.save()
            assert rig.disk.used_bytes < 3 * jobs * len(payload(1000)) + 2 * 8000
            assert len(rig.disk.files) < 60
    written = {
        kind: sum(size for name, _, size in rig.disk.writes if name.endswith(kind))
        for kind in (".log", ".msg")
    }
    assert written[".msg"] < 1.2 * written[".log"]
    assert rig.payloads() == [payload(seq) for seq in rig.messages.live]
    assert 1 in rig.messages.live


def test_scattered_survivors_are_merged_into_few_files():
    rig = Rig(segment_bytes=8000)
    for _ in range(60):
        rig.publish(20, each=4)
        last = rig.messages.last_seq
        rig.remove(range(last - 78, last + 1))
        rig.save()
    assert len(rig.messages.live) == 60 and len(rig.disk.named(".msg")) <= 8


def test_the_log_is_kept_for_a_follower_until_it_has_caught_up():
    rig = Rig(keep_log_bytes=100_000)
    rig.store.keep_log_from(20)
    for _ in range(100):
        rig.append(bytes(100))
    rig.save()
    assert 0 < rig.store.base_index < 20
    rig.store.keep_log_from(None)
    rig.store.on_idle()
    rig.disk.run_pending()
    assert rig.store.base_index == 100


@pytest.mark.parametrize("limits", [{"keep_log_bytes": 3000}, {"reserve_bytes": 1 << 50}])
def test_the_log_is_not_kept_past_the_limit_or_on_a_full_disk(limits):
    rig = Rig(**{"keep_log_bytes": 100_000} | limits)
    rig.store.keep_log_from(20)
    for _ in range(100):
        rig.append(bytes(100))
    rig.save()
    assert rig.store.base_index == 100


@pytest.mark.parametrize("seq", [3, 40])
def test_an_erased_message_leaves_the_disk(seq):
    rig = Rig()
    rig.publish(40)
    rig.save()
    rig.messages.erase(seq)
    assert rig.store.checkpoint_due
    rig.save()
    assert not rig.disk.holding(payload(seq))
    assert rig.payloads() == [payload(other) for other in range(1, 41) if other != seq]


def test_an_erasure_is_finished_after_a_restart():
    rig, saved = Rig(), []
    rig.publish(40)
    rig.messages.erase(3)
    rig.store.save_checkpoint(Checkpoint(40, 1, b"", b""), {}, lambda: saved.append(True))
    while not saved:
        rig.disk.step()
    assert rig.disk.holding(payload(3))
    rig.reopen()
    rig.disk.run_pending()
    assert not rig.disk.holding(payload(3))


def test_a_checkpoint_that_finds_no_room_is_given_up_and_frees_what_it_took():
    rig = Rig()
    rig.publish(5)
    rig.sync()
    rig.disk.capacity_bytes = rig.disk.used_bytes + 500
    rig.save(state=bytes(1000))
    assert (rig.store.checkpoint, rig.failures, rig.disk.named("checkpoint")) == (None, [], [])
    rig.disk.capacity_bytes += 10_000
    rig.save(state=bytes(1000))
    assert rig.store.checkpoint.index == 5


def test_restarts_do_not_pile_up_segments():
    rig = Rig(checkpoint_entries=10_000, segment_bytes=1 << 20)
    for _ in range(100):
        rig.reopen()
        rig.publish(1)
        if rig.store.checkpoint_due:
            rig.save()
    assert len(rig.disk.named(".log")) < 20


def test_compression_shrinks_closed_segments_once_and_survives_a_lost_index():
    rig = Rig(segment_bytes=20_000)
    rig.publish(100, each=10)
    rig.save()
    plain_bytes = rig.disk.used_bytes
    rig.messages.set_compression(True)
    rig.save()
    packed = rig.disk.named(".msg")
    assert rig.disk.used_bytes < 0.6 * plain_bytes
    rig.reopen().messages.set_compression(True)
    rig.save()
    assert rig.disk.named(".msg") == packed
    for name in rig.disk.named(".idx"):
        rig.disk.lose(name)
    assert rig.reopen().loss is None
    assert rig.payloads() == [payload(seq) for seq in range(1, 1001)]
