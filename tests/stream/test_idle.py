"""What a stream or a consumer has forgotten leaves its files and memory with no more traffic."""

import sys

import pytest

from jetray.replica.limits import Limits as DriverLimits
from jetray.store.limits import KIB
from jetray.stream.state.dedupe import MessageIds, single_record
from tests.consumer.rig import Rig
from tests.stream.rig import ID, SECOND, StreamRig, message

LIMITS = DriverLimits()
SETTLED_S = LIMITS.idle_s + LIMITS.settle_s + 1
EMPTY_BYTES = 8 * KIB  # a checkpoint, a vote and a segment's header, in two copies each


def disk_bytes(rig, group="S"):
    """The size of the group's largest replica."""
    disks = [disk for (_, each), disk in rig.world.disks.items() if each == group]
    return max(sum(map(disk.size, disk.names())) for disk in disks)


def checkpoint(rig):
    """Save a checkpoint now, as a longer run would have."""
    for host in rig.world.hosts.values():
        for replica in host.replicas.values():
            replica.call(lambda driver: driver._checkpoint())
    rig.world.run()


@pytest.mark.parametrize("replicas", [1, 3])
def test_forgotten_ids_leave_the_disk(replicas):
    rig = StreamRig(replicas, max_msgs=10, duplicate_window=30 * SECOND)
    for start in range(0, 10_000, 1000):
        rig.publish_all(*[message(headers={ID: n}, reply="") for n in range(start, start + 1000)])
    rig.world.advance(SETTLED_S)
    assert disk_bytes(rig) > 400 * KIB
    rig.world.advance(30)
    assert disk_bytes(rig) < EMPTY_BYTES
    rig.restart_all()
    assert len(rig.live()) == 10


def test_forgotten_ids_leave_the_memory():
    ids, count = MessageIds(100), 20_000
    for start in range(0, count, 100):
        ids.add({b"%d" % seq: single_record(seq, seq) for seq in range(start, start + 100)})
    full_bytes = sum(map(sys.getsizeof, ids._shards))
    while len(ids) > 100:
        ids.forget_oldest_bucket(count)
    assert sum(map(sys.getsizeof, ids._shards)) < full_bytes / 10
    assert ids.get(b"19999") == single_record(19_999, 19_999)


def test_a_drained_work_queue_keeps_no_messages_timers_or_log():
    rig = Rig(1, retention="workqueue", allow_msg_ttl=True)
    rig.create(max_ack_pending=-1)
    rig.publish_all(*[message(headers={"Nats-TTL": "1h"}, reply="")] * 3000)
    checkpoint(rig)
    for _ in range(1000):
        rig.ack(*rig.pull(3), reply="done")
    assert min(disk_bytes(rig), disk_bytes(rig, rig.groups["C"])) > 100 * KIB
    rig.world.advance(SETTLED_S)
    assert max(disk_bytes(rig), disk_bytes(rig, rig.groups["C"])) < EMPTY_BYTES
    assert not rig.machine.state.ttls.parts()


def test_a_checkpoint_of_many_leases_is_replaced_once_they_are_acked():
    rig = Rig(1)
    rig.create(metadata={"jetray.group.key": "subject"}, max_ack_pending=-1)
    rig.fill(3000, "s.{}")
    received = rig.pull(3000)
    checkpoint(rig)
    rig.ack(*received, reply="done")
    assert disk_bytes(rig, rig.groups["C"]) > 100 * KIB
    rig.world.advance(SETTLED_S)
    assert disk_bytes(rig, rig.groups["C"]) < EMPTY_BYTES


@pytest.mark.parametrize("restart", [False, True])
def test_the_zeros_ahead_of_the_log_go_and_a_rare_write_does_not_bring_them_back(restart):
    rig = StreamRig(1)
    while disk_bytes(rig) < 1000 * KIB:
        size_bytes = 10 * KIB * rig.publish(payload=bytes(10 * KIB))["seq"]
    assert disk_bytes(rig) > 1.5 * size_bytes
    if restart:
        rig.restart_all()
    rig.world.advance(SETTLED_S)
    rig.publish()
    assert disk_bytes(rig) < size_bytes + 2 * EMPTY_BYTES
    rig.restart_all()
    assert len(rig.live()) == size_bytes // (10 * KIB) + 1


def test_rare_writes_bring_no_checkpoints():
    rig = StreamRig(1, max_msgs=5)
    for number in range(20):
        rig.publish(payload=bytes(100), headers={ID: number})
        rig.world.advance(SETTLED_S)
    assert rig.world.replica("S", "a").store.checkpoint is None
