import errno

import pytest

from jetray.store.errors import Damaged
from jetray.store.format.run import MessageRun
from tests.store.model import send_snapshot
from tests.store.rig import Rig, payload


@pytest.fixture
def leader():
    rig = Rig()
    rig.publish(20, each=3)
    rig.remove(range(0, 61, 7))
    rig.save({"part": lambda: b"the part"})
    return rig


def chunks_of(rig):
    source = rig.store.open_snapshot()
    return list(iter(lambda: source.next_chunk(500), None))


def install(source, rig):
    sink = rig.store.begin_install()
    send_snapshot(source, sink)
    sink.finish(lambda: None)
    rig.disk.run_pending()


def test_a_snapshot_replaces_everything(leader):
    follower = Rig()
    follower.add(MessageRun(1, 0, [b"x"], [b""], [b"the old life"]))
    follower.save()
    install(leader.store.open_snapshot(), follower)
    follower.disk.lose_power()
    for store in (follower.store, follower.reopen()):
        assert store.checkpoint == leader.store.checkpoint
        assert (store.base_index, store.term_at(20), store.last_index) == (20, 1, 20)
        assert store.read_parts() == {"part": b"the part"}
    assert follower.payloads() == leader.payloads()
    assert not follower.disk.holding(b"the old life")


def test_a_snapshot_is_unchanged_by_what_the_store_does_meanwhile(leader):
    expected, source = leader.payloads(), leader.store.open_snapshot()
    leader.remove(range(61))
    leader.save()
    follower = Rig()
    install(source, follower)
    assert follower.payloads() == expected
    assert follower.store.read_parts() == {"part": b"the part"}
    leader.disk.run_pending()
    assert not leader.disk.holding(b"<message")


def test_a_message_larger_than_a_segment_crosses_in_chunks():
    leader, follower = Rig(), Rig()
    leader.add(MessageRun(1, 0, [b"s"] * 2, [b""] * 2, [b"x" * 200_000, b"small"]))
    leader.save()
    install(leader.store.open_snapshot(), follower)
    assert follower.payloads() == [b"x" * 200_000, b"small"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda chunks: chunks[:-1],
        lambda chunks: chunks[:2] + chunks[3:],
        lambda chunks: chunks + chunks,
        lambda chunks: [chunks[0], chunks[1][::-1], *chunks[2:]],
        lambda chunks: [],
    ],
)
def test_a_spoilt_stream_is_refused_and_leaves_nothing_behind(leader, spoil):
    follower = Rig()
    sink = follower.store.begin_install()
    with pytest.raises(Damaged):
        for chunk in spoil(chunks_of(leader)):
            sink.write(chunk)
        sink.finish(pytest.fail)
    sink.abort()
    follower.disk.run_pending()
    assert (follower.store.checkpoint, follower.disk.names()) == (None, [])


def test_the_log_cannot_change_during_an_install(leader):
    follower = Rig()
    follower.append()
    sink = follower.store.begin_install()
    send_snapshot(leader.store.open_snapshot(), sink)
    sink.finish(lambda: None)
    with pytest.raises(ValueError, match="being installed"):
        follower.append()


def test_a_damaged_source_never_goes_on_and_recovers_once_the_message_is_removed(leader):
    leader.disk.corrupt(payload(30))
    leader.reopen()
    source = leader.store.open_snapshot()
    for _ in range(2):
        with pytest.raises(Damaged):
            source.next_chunk(1 << 20)
    leader.remove(leader.store.damaged)
    assert leader.store.checkpoint_due
    leader.save()
    assert chunks_of(leader)


def test_a_loss_is_kept_through_an_install(leader):
    follower = Rig()
    follower.publish(2)
    follower.sync()
    follower.disk.corrupt(payload(1))
    loss = follower.reopen().loss
    install(leader.store.open_snapshot(), follower)
    assert loss is not None and follower.reopen().loss == loss
    assert follower.payloads() == leader.payloads()


def test_an_install_that_finds_no_room_says_so_and_the_store_reopens_as_it_was(leader):
    follower = Rig()
    follower.append()
    sink = follower.store.begin_install()
    send_snapshot(leader.store.open_snapshot(), sink)
    sink.finish(pytest.fail)
    follower.disk.capacity_bytes = 0
    follower.disk.run_pending()
    assert [error.errno for error in follower.failures] == [errno.ENOSPC]
    assert (follower.reopen().last_index, follower.store.loss) == (1, None)


def test_an_install_of_many_small_files_waits_for_the_disk_no_more_often_than_one_of_few():
    waits = []
    for entries in (20, 200):
        leader, follower = Rig(), Rig()
        leader.publish(entries, each=3)
        leader.save()
        sink = follower.store.begin_install()
        send_snapshot(leader.store.open_snapshot(), sink)
        follower.disk.run_pending()
        sink.finish(lambda: None)
        waits.append(sum(iter(follower.disk.step, False)))
        follower.reopen()
        assert follower.payloads() == leader.payloads()
    assert waits[0] == waits[1]
