import pytest

from jetray.stream.limits import Limits
from tests.stream.rig import StreamRig, code, message


def fast(first, last=None, gaps="fail", batch_id="f", flow=4, operation=None, headers=None):
    def reply(seq):
        return f"in.{batch_id}.{flow}.{gaps}.{seq}.{operation or int(seq > 1)}.$FI"

    return [message(headers=headers, reply=reply(seq)) for seq in range(first, (last or first) + 1)]


def ack(seq, every):
    return {"type": "ack", "seq": seq, "msgs": every}


def test_a_flow_ack_waits_for_the_disk():
    rig = StreamRig(allow_batched=True)
    assert rig.publish_all(*fast(1)) == [ack(0, 4)]
    rig.world.stalled_disks = {"b", "c"}
    assert rig.publish_all(*fast(2, 9)) == []
    rig.world.stalled_disks = set()
    assert rig.answers() == [ack(4, 4), ack(8, 4)]


@pytest.mark.parametrize("headers", [None, {"Each": "parsed"}])
def test_a_second_publisher_starts_slowly(headers):
    rig = StreamRig(allow_batched=True)
    rig.publish_all(*fast(1, batch_id="other"))
    answers = rig.publish_all(*fast(1, 30, flow=10, headers=headers))
    assert answers == [ack(0, 1), ack(1, 2), ack(3, 4), ack(7, 8), ack(15, 10), ack(25, 10)]


@pytest.mark.parametrize("gaps", ["ok", "fail"])
def test_a_new_leader_goes_on_from_what_was_stored(gaps):
    rig = StreamRig(allow_batched=True)
    rig.publish_all(*fast(1, 5, gaps))
    rig.fail_over()
    assert rig.publish_all(*fast(6, gaps=gaps)) == [ack(6, 2)]
    rig.restart_all()
    answers = rig.publish_all(*fast(9, gaps=gaps, operation=2))
    seq, count = (7, 9) if gaps == "ok" else (6, 6)
    assert answers == [
        {"type": "gap", "last_seq": 7, "seq": 9},
        {"stream": "S", "seq": seq, "batch": "f", "count": count},
    ]
    rig.live()
    assert not any(machine.state.fast_batches for machine in rig.machines())


def test_an_idle_batch_is_forgotten_and_a_ping_keeps_one():
    rig = StreamRig(limits=Limits(fast_batches_per_stream=2), allow_batched=True)
    rig.publish_all(*fast(1, batch_id="idle"), *fast(1, batch_id="pinged"))
    assert code(rig.publish_all(*fast(1, batch_id="third"))[0]) == 10211
    rig.world.advance(6)
    rig.publish_all(*fast(1, batch_id="pinged", operation=4))
    rig.world.advance(6)
    assert [list(machine.state.fast_batches) for machine in rig.machines()] == [[b"pinged"]] * 3
    assert code(rig.publish_all(*fast(2, batch_id="idle"))[0]) == 10208
    assert rig.publish_all(*fast(2, batch_id="pinged", operation=3))[0]["count"] == 1


def test_turning_the_setting_off_ends_every_batch():
    rig = StreamRig(allow_batched=True)
    rig.publish_all(*fast(1))
    rig.update(allow_batched=False)
    assert code(rig.publish_all(*fast(2))[0]) == 10205
    rig.update(allow_batched=True)
    assert code(rig.publish_all(*fast(2))[0]) == 10208
    rig.fail_over()
    assert code(rig.publish_all(*fast(2))[0]) == 10208
