from random import Random

import pytest

from jetray.consumer.limits import MIN_READ_AHEAD
from jetray.wire.envelope import Channel
from tests.consumer.groups.test_groups import Group
from tests.consumer.rig import summary
from tests.stream.rig import message


def deliveries(seed, **fields):
    """Everything that three members get in a random session, and the leases that are left."""
    random = Random(seed)
    rig = Group(key="header:K", max_ack_pending=random.choice([25, 1000]), headers_only=seed == 0)
    keys = [random.randrange(150) for _ in range(400)]
    rig.publish_all(*[message("s.a", b"x", {"K": key} if key > 5 else {}) for key in keys])
    seen, held = [], []
    for _ in range(25):
        for member in random.choices("abc", k=random.randint(1, 3)):
            options = {"jetray_member": member, "jetray_supervised": member == "c", **fields}
            rig.request(to=member, batch=random.randint(1, 20), **options)
        received = [got for got in rig.received() if not got.status]
        seen += sorted(received, key=lambda got: got.consumer_seq)
        held += seen[len(seen) - len(received) :]
        random.shuffle(held)
        if answered := [held.pop() for _ in range(random.randint(0, len(held)))]:
            rig.ack(*answered[:1], body=random.choice(["+ACK"] * 5 + ["-NAK"]))
        if answered[1:]:
            rig.ack(*answered[1:])
    group = rig.world.machine(rig.groups["C"]).state.group
    return seen, {seq: lease[:3] for seq, lease in group.leases.items()}, group.supervised


@pytest.mark.parametrize("seed", range(6))
def test_keys_leased_in_bulk_are_as_if_leased_one_by_one(seed):
    """A pull with `max_bytes` is served one key at a time."""
    in_bulk = deliveries(seed)
    assert len(in_bulk[0]) > 100
    assert in_bulk == deliveries(seed, max_bytes=1 << 20)


def cut_off_from_stream(rig):
    """Lose all that the stream tells the group from now on."""
    rig.world.drop = lambda sent: sent.channel == Channel.MACHINE and sent.sender.mailbox == "S"


def test_next_keys_are_read_before_the_last_ones_run_out():
    rig = Group(range(200))
    assert len(rig.pull(MIN_READ_AHEAD // 4) + rig.pull(MIN_READ_AHEAD // 4)) == MIN_READ_AHEAD // 2
    cut_off_from_stream(rig)
    assert len(rig.pull(MIN_READ_AHEAD)) == MIN_READ_AHEAD


def test_message_of_the_earlier_read_is_not_delivered_once_it_has_expired():
    rig, seqs = Group(stream={"allow_msg_ttl": True}), range(1, 200)
    ttls = {MIN_READ_AHEAD: {"Nats-TTL": "1s"}}
    rig.publish_all(*[message(f"s.{seq}", b"", ttls.get(seq)) for seq in seqs])
    received = rig.pull(MIN_READ_AHEAD // 4) + rig.pull(MIN_READ_AHEAD // 4)
    cut_off_from_stream(rig)
    rig.world.advance(1.1)
    received += rig.pull(MIN_READ_AHEAD)
    assert summary(received) == [seq for seq in seqs if seq not in ttls][: len(received)]
    assert len(received) > MIN_READ_AHEAD
