"""What is erased, purged or expired leaves the files of every replica."""

import pytest

from jetray.replica.limits import Limits as DriverLimits
from jetray.store.disk.memory import MemoryDisk
from jetray.store.limits import Limits as StoreLimits
from jetray.store.messages import packing
from jetray.stream.limits import Limits
from tests.stream.rig import SECOND, StreamRig, code, message

SECRET, SECRET_ID = b"<card 4111>", "order-of-alice"
SMALL = DriverLimits(store=StoreLimits(segment_bytes=4096, checkpoint_bytes=8192))


def nodes_holding(rig, *secrets):
    """The nodes that have any of these in a file."""
    secrets = secrets or (SECRET, SECRET_ID.encode())
    return "".join(
        node
        for (node, _), disk in sorted(rig.world.disks.items())
        for files in [[disk.read(name, 0, disk.size(name)) for name in disk.names()]]
        if any(secret in data for secret in secrets for data in files)
    )


def secret(subject="s.secret", **headers):
    return message(subject, SECRET, {"Nats-Msg-Id": SECRET_ID, **headers})


def fill(rig, count, start=0):
    for number in range(start, start + count):
        rig.publish("s.other", bytes(200), {"Nats-Msg-Id": f"other-{number}"})


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (60, 0), (60, 1), (3, 60)])
def test_an_erased_message_and_its_id_are_in_no_file_at_the_answer(replicas, before, after):
    rig = StreamRig(replicas, Limits(bucket_ids=16), driver_limits=SMALL)
    fill(rig, before)
    seq = rig.publish_all(secret())[0]["seq"]
    fill(rig, after, before)
    rig.world.advance(2)
    assert len(nodes_holding(rig)) == replicas
    assert rig.api("MSG.DELETE", seq=seq)["success"]
    assert nodes_holding(rig, SECRET, SECRET_ID.encode(), b"s.secret") == ""
    rig.restart_all()
    assert len(rig.live()) == before + after


def test_an_erased_id_still_counts_as_a_duplicate_and_as_the_last_id():
    rig = StreamRig()
    rig.publish_all(secret())
    rig.api("MSG.DELETE", seq=1)
    for _ in range(2):
        assert rig.publish_all(secret())[0]["duplicate"]
        rig.restart_all()
    wrong = rig.publish(headers={"Nats-Expected-Last-Msg-Id": "another"})
    assert wrong["error"]["description"] == "wrong last msg ID: (erased)"
    assert nodes_holding(rig) == ""
    assert rig.publish(headers={"Nats-Expected-Last-Msg-Id": SECRET_ID})["seq"] == 2


def test_an_erased_id_is_a_duplicate_though_an_older_message_had_it_too():
    rig = StreamRig(1, duplicate_window=10 * SECOND)
    rig.publish_all(secret())
    for number in range(2):  # these keep the first message's bucket of ids
        rig.world.advance(6)
        fill(rig, 1, number)
    seq = rig.publish_all(secret())[0]["seq"]
    assert rig.api("MSG.DELETE", seq=seq)["success"]
    rig.restart_all()
    assert rig.publish_all(secret()) == [{"stream": "S", "seq": seq, "duplicate": True}]


def test_the_id_leaves_the_later_file_that_holds_the_note_of_its_batch():
    rig = StreamRig(1, Limits(entry_bytes=1000), driver_limits=SMALL, allow_atomic=True)
    rig.commit(secret(), *(message(payload=bytes(900)) for _ in range(20)))
    fill(rig, 60)
    rig.restart_all()
    assert rig.api("MSG.DELETE", seq=1)["success"]
    assert nodes_holding(rig) == ""


def test_an_earlier_try_that_was_cut_from_a_log_is_erased_too():
    rig = StreamRig()
    rig.publish(payload=bytes(100_000))  # so that its file is not rewritten to save room
    rig.world.advance(1)
    rig.world.isolated = {rig.world.leader("S")}
    rig.send(secret())
    rig.wait_for_leader()
    seq = rig.publish_all(secret())[-1]["seq"]
    rig.world.isolated = set()
    rig.world.advance(3)
    assert rig.api("MSG.DELETE", seq=seq)["success"]
    assert nodes_holding(rig) == ""


def test_the_answer_waits_for_a_slow_replica_while_publishes_go_on():
    rig = StreamRig()
    rig.publish_all(secret())
    rig.world.advance(1)
    rig.world.stalled_disks.add("c")
    rig.send_request("MSG.DELETE", seq=1)
    rig.world.advance(1)
    assert rig.publish()["seq"] == 2
    assert (rig.responses(), "c" in nodes_holding(rig)) == ([], True)
    rig.world.stalled_disks.clear()
    rig.world.advance(0.5)
    assert (rig.responses()[0]["success"], nodes_holding(rig)) == (True, "")


def test_a_replica_that_is_down_is_not_waited_for_and_erases_on_its_return():
    rig = StreamRig()
    rig.publish_all(secret())
    rig.world.advance(1)
    rig.world.crash("c")
    assert rig.api("MSG.DELETE", seq=1)["success"]
    assert nodes_holding(rig) == "c"
    rig.world.restart("c")
    rig.world.advance(2)
    assert nodes_holding(rig) == ""


def test_an_erasure_that_a_backup_holds_up_says_so_and_ends_with_it():
    rig = StreamRig()
    rig.publish_all(secret())
    being_read = rig.machine.contents.messages.pin()
    answer = rig.api("MSG.DELETE", seq=1)
    assert (code(answer), nodes_holding(rig)) == (10057, "a")
    assert answer["error"]["description"].endswith("is still being erased on node-a")
    being_read.close()
    rig.world.advance(1)
    assert nodes_holding(rig) == ""


REMOVALS = {
    "purge": lambda rig: rig.api("PURGE"),
    "purge of a subject": lambda rig: rig.api("PURGE", filter="s.secret"),
    "purge that keeps most": lambda rig: rig.api("PURGE", keep=60),
    "delete without erasure": lambda rig: rig.api("MSG.DELETE", seq=1, no_erase=True),
    "KV purge": lambda rig: rig.publish("s.secret", headers={"Nats-Rollup": "sub"}),
    "expiry": lambda rig: rig.world.until(lambda: 1 not in rig.machine.contents.live, 200),
}


@pytest.mark.parametrize("restart", ["", "at once", "after a checkpoint"])
@pytest.mark.parametrize("removal", REMOVALS)
def test_a_removed_payload_leaves_the_disk_with_no_further_traffic(removal, restart):
    rig = StreamRig(driver_limits=SMALL, allow_rollup_hdrs=True, allow_msg_ttl=True)
    rig.publish_all(secret(**{"Nats-TTL": "5s"} if removal == "expiry" else {}))
    fill(rig, 60)
    REMOVALS[removal](rig)
    if restart == "after a checkpoint":
        fill(rig, 40, 60)
    if restart:
        rig.restart_all()
    rig.world.advance(3)
    assert nodes_holding(rig, SECRET) == ""


def test_a_large_purge_leaves_the_disk_under_the_default_limits():
    rig = StreamRig()
    rig.publish_all(*[message(payload=SECRET * 450)] * 100)
    assert rig.api("PURGE")["purged"] == 100
    rig.world.advance(2)
    assert nodes_holding(rig, SECRET) == ""


def test_a_stream_that_removes_all_the_time_rewrites_its_files_less_and_less_often():
    rig = StreamRig(1, allow_rollup_hdrs=True)
    store, checkpoints = rig.world.replica("S", "a").store, set()
    for second in range(240):
        rig.publish(payload=b"<value %d>" % second, headers={"Nats-Rollup": "sub"})
        rig.world.advance(1)
        checkpoints.add(store.checkpoint and store.checkpoint.index)
    assert len(checkpoints) < 12
    assert nodes_holding(rig, b"<value 175>") == ""


@pytest.fixture
def packed_bytes(monkeypatch):
    """The sizes of the writes that rewriting makes."""
    sizes, write = [], MemoryDisk.write

    def counted(disk, name, offset, data):
        if name.endswith(".msg"):
            sizes.append(len(data))
        write(disk, name, offset, data)

    monkeypatch.setattr(MemoryDisk, "write", counted)
    return sizes


@pytest.mark.interpreted
def test_steady_expiry_does_not_copy_a_file_every_minute_nor_hold_up_a_purge(packed_bytes):
    rig = StreamRig(1, allow_msg_ttl=True)
    for number in range(10):
        rig.publish(headers={"Nats-TTL": f"{5 + 60 * number}s"})
    rig.publish_all(secret(), *[message("s.old", bytes(1_000_000))] * 4)
    rig.world.advance(600)
    assert sum(packed_bytes) < 5_000_000
    rig.api("PURGE", filter="s.secret")
    rig.world.advance(3)
    assert nodes_holding(rig, SECRET) == ""


def test_expired_messages_leave_the_disk_once_the_steady_rate_allows():
    rig = StreamRig(1, allow_msg_ttl=True)
    rig.publish("s.old", bytes(1_000_000))
    rig.publish_all(message(headers={"Nats-TTL": "1s"}), secret(**{"Nats-TTL": "10s"}))
    rig.world.advance(200)
    assert nodes_holding(rig, SECRET) == "a"
    rig.world.advance(50)
    assert nodes_holding(rig, SECRET) == ""


@pytest.mark.interpreted
def test_steady_purges_begin_at_once_and_then_copy_at_the_steady_rate(packed_bytes):
    rig = StreamRig(1, driver_limits=DriverLimits(purge_steady_bytes_per_s=10))
    rig.publish_all(*[message(payload=bytes(1000))] * 100)
    for seq in range(1, 21):
        rig.api("MSG.DELETE", seq=seq, no_erase=True)
        rig.world.advance(70)
    assert 450_000 < sum(packed_bytes) < 550_000  # five rounds


def test_a_round_waits_for_a_follower_that_left_after_it_was_planned():
    rig = StreamRig()
    rig.publish_all(secret(), message(payload=bytes(100_000)))
    rig.api("PURGE", filter="s.secret")
    rig.world.advance(0.5)
    rig.world.crash("c")
    rig.publish()
    rig.world.advance(10)
    assert rig.world.replica("S", "a").store.base_index == 0
    rig.world.advance(55)
    assert nodes_holding(rig, SECRET) == "c"


def stream_of_megabytes(monkeypatch):
    """Return a stream of four full segments, and a list of the bytes of each write to a file."""
    rig = StreamRig(1, driver_limits=DriverLimits(store=StoreLimits(segment_bytes=1 << 20)))
    for start in range(0, 4000, 50):
        rig.publish_all(*[message("s.a", b"%1000d" % (start + n + 1)) for n in range(50)])
    written, write = [], MemoryDisk.write

    def counted(disk, name, offset, data):
        written.append(len(data))
        write(disk, name, offset, data)

    monkeypatch.setattr(MemoryDisk, "write", counted)
    return rig, written


@pytest.mark.interpreted
def test_later_erasures_copy_a_piece_of_a_segment_and_encode_only_one_run(monkeypatch):
    rig, written = stream_of_megabytes(monkeypatch)
    assert rig.api("MSG.DELETE", seq=1)["success"]
    assert sum(written) > 1_000_000
    encoded, encode = [], packing.encode_as_run
    monkeypatch.setattr(packing, "encode_as_run", lambda run: encoded.append(run) or encode(run))
    erased = range(100, 1000, 100)
    written.clear()
    for seq in erased:
        assert rig.api("MSG.DELETE", seq=seq)["success"]
        assert nodes_holding(rig, b"%1000d" % seq) == ""
    assert sum(written) < len(erased) * 300_000
    assert sum(len(run.seqs) for run in encoded) < len(erased) * 100
    rig.restart_all()
    stored = rig.machine.contents.messages.read(rig.live(), 1 << 30)
    assert stored.seqs == [seq for seq in range(2, 4001) if seq not in erased]
    assert stored.payloads == [b"%1000d" % seq for seq in stored.seqs]


@pytest.mark.interpreted
def test_erasures_that_come_together_share_their_rewrites(monkeypatch):
    rig, written = stream_of_megabytes(monkeypatch)
    responses = []
    for seq in range(1, 4000, 40):
        rig.send_request("MSG.DELETE", seq=seq)
    rig.world.until(lambda: responses.extend(rig.responses()) or len(responses) == 100)
    assert all(response["success"] for response in responses)
    assert sum(written) < 3 * 4_000_000
