from base64 import b64decode

import pytest

from jetray.replica.limits import Limits as DriverLimits
from jetray.store.limits import Limits as StoreLimits
from jetray.store.store import Store
from jetray.stream.limits import Limits
from tests.stream.rig import ID, LAST_ID, LAST_SUBJECT_SEQ, SECOND, StreamRig, message

OFTEN = DriverLimits(
    store=StoreLimits(
        segment_bytes=4096, checkpoint_bytes=2048, keep_log_bytes=0, zero_ahead_bytes=0
    )
)


def fill(rig):
    for number in range(60):
        rig.publish(f"s.{number % 7}", bytes(100), {ID: number})
    rig.api("MSG.DELETE", seq=30)
    rig.update(description="changed")


def check_filled(rig, before):
    assert rig.api("INFO")["config"]["description"] == "changed"
    assert rig.state(subjects_filter=">", deleted_details=True) == before
    assert rig.publish(headers={ID: 0}) == {"stream": "S", "seq": 1, "duplicate": True}
    assert rig.publish("s.0", headers={LAST_SUBJECT_SEQ: 57, LAST_ID: 59})["seq"] == 61


@pytest.mark.parametrize("driver_limits", [None, OFTEN], ids=["log", "checkpoint"])
def test_a_restart_keeps_everything(driver_limits):
    rig = StreamRig(limits=Limits(bucket_ids=8), driver_limits=driver_limits, max_msgs=40)
    fill(rig)
    before = rig.state(subjects_filter=">", deleted_details=True)
    rig.restart_all()
    check_filled(rig, before)


def test_a_replica_that_catches_up_by_snapshot_can_lead():
    rig = StreamRig(limits=Limits(bucket_ids=8), driver_limits=OFTEN, max_msgs=40)
    rig.world.crash("c")
    rig.world.advance(3)
    fill(rig)
    before = rig.state(subjects_filter=">", deleted_details=True)
    rig.world.restart("c")
    rig.world.advance(2)
    assert rig.api("LEADER.STEPDOWN", placement={"preferred": "node-c"})["success"]
    rig.world.until(lambda: rig.world.leader("S") == "c")
    rig.wait_for_leader()
    check_filled(rig, before)


def test_a_compressed_stream_takes_less_disk_and_reads_the_same():
    sizes = []
    for compression in ("none", "s2"):
        rig = StreamRig(1, driver_limits=OFTEN, compression=compression)
        for _ in range(60):
            rig.publish(payload=b"text " * 400)
        rig.world.advance(5)
        rig.restart_all()
        assert b64decode(rig.api("MSG.GET", seq=2)["message"]["data"]) == b"text " * 400
        disk = rig.world.disks["a", "S"]
        sizes.append(sum(map(disk.size, disk.names())))
    assert sizes[1] < sizes[0] / 2


def test_a_memory_stream_that_has_forgotten_starts_again_from_its_assignment():
    rig = StreamRig(storage="memory", first_seq=100)
    rig.update(max_msgs=1)
    rig.publish_all(message(), message())
    rig.restart_all()
    assert [answer["seq"] for answer in rig.publish_all(message(), message())] == [100, 101]
    assert rig.live() == [101]


def test_a_stream_that_lost_its_first_config_entry_reuses_no_sequence():
    rig = StreamRig(1)
    rig.publish_all(message(), message())
    rig.machine.state.revision = 0
    rig.update()
    assert rig.publish()["seq"] == 3


@pytest.mark.interpreted
def test_a_stream_opens_without_message_ids_that_are_lost_for_good(monkeypatch):
    rig = StreamRig(1, driver_limits=OFTEN)
    fill(rig)
    monkeypatch.setattr(Store, "read_parts", lambda store: {})
    rig.restart_all()
    assert rig.publish(headers={ID: 0}) == {"stream": "S", "seq": 61}


def test_a_new_leader_finishes_trimming_to_a_new_limit():
    rig = StreamRig(limits=Limits(slice_size=1))
    rig.publish_all(*(message(f"s.{number}") for number in range(2000)))
    rig.world.drop = lambda envelope: rig.world.machine("S", "a").contents.count < 1900
    rig.update(wait=False, max_msgs=300)
    rig.world.run()
    assert 300 < rig.machine.contents.count < 1900
    rig.world.crash("a")
    rig.world.drop = lambda envelope: False
    rig.wait_for_leader()
    assert rig.live() == list(range(1701, 2001))


def test_messages_expire_on_time_under_any_leader():
    rig = StreamRig(max_age=10 * SECOND)
    start_s = rig.world.now_s
    rig.publish()
    rig.world.advance(5)
    rig.publish()
    rig.fail_over()
    rig.world.advance(start_s + 9.7 - rig.world.now_s)
    assert rig.live() == [1, 2]
    rig.world.advance(0.11)
    assert rig.live() == [2]
    rig.world.advance(5)
    assert rig.live() == []
    assert (rig.state()["first_seq"], rig.state()["last_seq"]) == (3, 2)


def test_a_shorter_age_applies_before_the_next_request():
    rig = StreamRig(limits=Limits(slice_size=4))
    rig.publish_all(*(message(f"s.{number}") for number in range(50)))
    rig.world.advance(2)
    rig.publish_all(*(message(f"s.{number}") for number in range(10)))
    rig.update(wait=False, max_age=SECOND)
    assert rig.state()["messages"] == 10


def test_an_idle_stream_sets_no_timer():
    rig = StreamRig(max_age=SECOND)
    rig.publish(headers={ID: 1})
    rig.world.advance(40)
    assert rig.world.replica("S", "a").driver.context.tick_s == float("inf")


def test_elections_and_a_lost_quorum_raise_advisories():
    rig = StreamRig()
    rig.world.crash("b")
    rig.world.crash("c")
    rig.publish_all(message())
    rig.world.advance(10)
    rig.answers()
    kinds = [event["type"].rpartition(".")[2] for event in rig.events]
    assert kinds == ["stream_leader_elected", "stream_quorum_lost"]
    assert rig.events[0]["leader"] == "node-a"


def test_an_erased_message_leaves_the_leader_once_a_slow_follower_has_caught_up():
    rig, secret = StreamRig(), b"to be forgotten"
    rig.world.stalled_disks.add("c")
    rig.publish_all(message(payload=secret), message())
    rig.send_request("MSG.DELETE", seq=1)
    rig.world.advance(0.5)
    rig.world.stalled_disks.clear()
    rig.world.advance(1)
    assert rig.responses()[0]["success"]
    for disk in rig.world.disks.values():
        assert not any(secret in disk.read(name, 0, disk.size(name)) for name in disk.names())


def test_a_memory_stream_keeps_what_its_paused_replica_has_when_the_others_restart(caplog):
    rig = StreamRig(storage="memory")
    rig.publish_all(*[message()] * 100)
    rig.world.advance(0.1)
    rig.world.isolated = {"c"}
    rig.world.restart("a")
    rig.world.restart("b")
    rig.world.advance(6)
    assert "S is waiting for node-c" in caplog.text
    rig.world.isolated = set()
    rig.wait_for_leader()
    assert len(rig.live()) == 100
    assert "S has lost the memory of too many replicas" in caplog.text
