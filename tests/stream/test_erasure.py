"""What is erased, purged or expired leaves the files of every replica."""

import pytest

from jetray.replica.limits import Limits as DriverLimits
from jetray.store.store import Limits as StoreLimits
from jetray.stream.limits import Limits
from tests.stream.rig import Rig, code, message

SECRET, SECRET_ID = b"<card 4111>", "order-of-alice"
SMALL = DriverLimits(store=StoreLimits(segment_bytes=4096, checkpoint_bytes=8192))


def holders(rig, *secrets):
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
    rig = Rig(replicas, Limits(bucket_ids=16), driver_limits=SMALL)
    fill(rig, before)
    seq = rig.publish_all(secret())[0]["seq"]
    fill(rig, after, before)
    rig.world.advance(2)
    assert len(holders(rig)) == replicas
    assert rig.api("MSG.DELETE", seq=seq)["success"]
    assert holders(rig, SECRET, SECRET_ID.encode(), b"s.secret") == ""
    rig.restart_all()
    assert len(rig.live()) == before + after


def test_an_erased_id_still_counts_as_a_duplicate_and_as_the_last_id():
    rig = Rig()
    rig.publish_all(secret())
    rig.api("MSG.DELETE", seq=1)
    for _ in range(2):
        assert rig.publish_all(secret())[0]["duplicate"]
        rig.restart_all()
    wrong = rig.publish(headers={"Nats-Expected-Last-Msg-Id": "another"})
    assert wrong["error"]["description"] == "wrong last msg ID: (erased)"
    assert holders(rig) == ""
    assert rig.publish(headers={"Nats-Expected-Last-Msg-Id": SECRET_ID})["seq"] == 2


def test_the_id_leaves_the_later_file_that_holds_the_note_of_its_batch():
    rig = Rig(1, Limits(entry_bytes=1000), driver_limits=SMALL, allow_atomic=True)
    rig.commit(secret(), *(message(payload=bytes(900)) for _ in range(20)))
    fill(rig, 60)
    rig.restart_all()
    assert rig.api("MSG.DELETE", seq=1)["success"]
    assert holders(rig) == ""


def test_an_earlier_try_that_was_cut_from_a_log_is_erased_too():
    rig = Rig()
    rig.publish(payload=bytes(100_000))  # so that its file is not rewritten to save room
    rig.world.advance(1)
    rig.world.isolated = {rig.world.leader("S")}
    rig.send(secret())
    rig.settle()
    seq = rig.publish_all(secret())[-1]["seq"]
    rig.world.isolated = set()
    rig.world.advance(3)
    assert rig.api("MSG.DELETE", seq=seq)["success"]
    assert holders(rig) == ""


def test_the_answer_waits_for_a_slow_replica_while_publishes_go_on():
    rig = Rig()
    rig.publish_all(secret())
    rig.world.advance(1)
    rig.world.stalled_disks.add("c")
    rig.ask("MSG.DELETE", seq=1)
    rig.world.advance(1)
    assert rig.publish()["seq"] == 2
    assert (rig.responses(), "c" in holders(rig)) == ([], True)
    rig.world.stalled_disks.clear()
    rig.world.advance(0.5)
    assert (rig.responses()[0]["success"], holders(rig)) == (True, "")


def test_a_replica_that_is_down_is_not_waited_for_and_erases_on_its_return():
    rig = Rig()
    rig.publish_all(secret())
    rig.world.advance(1)
    rig.world.crash("c")
    assert rig.api("MSG.DELETE", seq=1)["success"]
    assert holders(rig) == "c"
    rig.world.restart("c")
    rig.world.advance(2)
    assert holders(rig) == ""


def test_an_erasure_that_a_backup_holds_up_says_so_and_ends_with_it():
    rig = Rig()
    rig.publish_all(secret())
    being_read = rig.machine.contents.messages.pin()
    answer = rig.api("MSG.DELETE", seq=1)
    assert (code(answer), holders(rig)) == (10057, "a")
    assert answer["error"]["description"].endswith("is still being erased on node-a")
    being_read.close()
    rig.world.advance(1)
    assert holders(rig) == ""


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
    rig = Rig(driver_limits=SMALL, allow_rollup_hdrs=True, allow_msg_ttl=True)
    rig.publish_all(secret(**{"Nats-TTL": "5s"} if removal == "expiry" else {}))
    fill(rig, 60)
    REMOVALS[removal](rig)
    if restart == "after a checkpoint":
        fill(rig, 40, 60)
    if restart:
        rig.restart_all()
    rig.world.advance(3)
    assert holders(rig, SECRET) == ""


def test_a_large_purge_leaves_the_disk_under_the_default_limits():
    rig = Rig()
    rig.publish_all(*[message(payload=SECRET * 450)] * 100)
    assert rig.api("PURGE")["purged"] == 100
    rig.world.advance(2)
    assert holders(rig, SECRET) == ""


def test_a_stream_that_removes_all_the_time_rewrites_its_files_less_and_less_often():
    rig = Rig(1, allow_rollup_hdrs=True)
    store, checkpoints = rig.world.replica("S", "a").store, set()
    for second in range(240):
        rig.publish(payload=b"<value %d>" % second, headers={"Nats-Rollup": "sub"})
        rig.world.advance(1)
        checkpoints.add(store.checkpoint and store.checkpoint.index)
    assert len(checkpoints) < 12
    assert holders(rig, b"<value 175>") == ""
