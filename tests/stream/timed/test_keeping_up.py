"""Removal and schedules keep up with writing, in few rounds of replication and short loop turns."""

import sys
from itertools import count

import pytest

from jetray.replica.limits import TURN_PASSES
from jetray.replica.limits import Limits as ReplicaLimits
from jetray.stream.limits import Limits
from tests.stream.rig import SECOND, StreamRig, message
from tests.stream.timed.test_schedules import at, plan, scheduling

SLICE = 8
SLICED = Limits(slice_size=SLICE, bucket_ids=64)
ROUND_S = 0.1


def slow_round(rig):
    """Let one round of replication finish, after a tenth of a second."""
    rig.world.stalled_disks = {"a"}
    rig.world.advance(ROUND_S)
    rig.world.finish_syncs("a")


def rounds_until(rig, condition):
    for rounds in range(1000):
        if condition():
            return rounds
        slow_round(rig)
    raise AssertionError("it never ends")


def unanswered(subjects, headers=None):
    return [message(subject, headers=headers, reply="") for subject in subjects]


def plans(pattern, number):
    return [(*plan(pattern, f"s.plan.{n}")[:3], "") for n in range(number)]


@pytest.mark.parametrize("markers", [0, SECOND])
@pytest.mark.parametrize("by_ttl", [False, True])
def test_expiry_keeps_up_with_many_slices_of_writes_in_each_round(by_ttl, markers):
    config = {"allow_msg_ttl": True} if by_ttl else {"max_age": 2 * SECOND}
    rig = StreamRig(1, SLICED, subject_delete_marker_ttl=markers, **config)
    contents, oldest_ns = rig.machine.contents, 0
    for step in range(60):
        subjects = (f"s.{step}.{n}" for n in range(25 * SLICE))
        rig.send(*unanswered(subjects, {"Nats-TTL": "2s"} if by_ttl else None))
        slow_round(rig)
        age_ns = rig.world.now.wall_ns - contents.messages.time_of(contents.first_seq)
        oldest_ns = max(oldest_ns, age_ns)
    assert 2 * SECOND <= oldest_ns <= 2.5 * SECOND


@pytest.mark.parametrize(
    ("purge", "config", "kept"),
    [
        ({"keep": 500}, None, range(4501, 5001)),
        ({"seq": 4001}, None, range(4001, 5001)),
        ({"filter": "s.0.*"}, None, range(2, 5001, 2)),
        (None, {"max_msgs": 500}, range(4501, 5001)),
        (None, {"max_bytes": 500 * 37 + 36}, range(4501, 5001)),
        (None, {"max_msgs_per_subject": 1}, range(4001, 5001)),
    ],
)
def test_a_removal_of_hundreds_of_slices_holds_a_publish_for_a_few_rounds(purge, config, kept):
    rig = StreamRig(1, SLICED)
    rig.publish_all(*unanswered(f"s.{n % 2}.{n % 1000:03}" for n in range(5000)))
    contents = rig.machine.contents
    rig.world.stalled_disks = {"a"}
    rig.send_request("PURGE", **purge) if purge else rig.update(wait=False, **config)
    rig.send(message("s.0.new"))
    assert rounds_until(rig, lambda: contents.last_seq == 5001) <= 6
    evicted = bool(config and "max_msgs_per_subject" not in config)
    assert list(contents.live) == [*kept[evicted:], 5001]


class Watched:
    """Stands in for a host, and records how many messages each of its loop turns removes."""

    def __init__(self, host, contents):
        self._host, self._contents, self.removed = host, contents, []

    def __getattr__(self, name):
        return getattr(self._host, name)

    def flush(self):
        before = self._contents.count
        self._host.flush()
        self.removed.append(before - self._contents.count)


def test_a_follower_that_catches_up_applies_a_few_removals_in_each_loop_turn():
    rig = StreamRig(limits=SLICED, driver_limits=ReplicaLimits(turn_work=2 * SLICE))
    world = rig.world
    rig.publish_all(*unanswered(f"s.{n}" for n in range(60 * SLICE)))
    rig.live()
    world.isolated = {"c"}
    for part in range(1, 51):
        rig.api("PURGE", seq=part * SLICE + 1)
    world.hosts["c"] = watched = Watched(world.hosts["c"], world.machine("S", "c").contents)
    world.isolated = set()
    world.until(lambda: sum(watched.removed) == 50 * SLICE)
    assert max(watched.removed) <= TURN_PASSES * 2 * SLICE


def test_schedules_that_are_due_together_fire_in_a_few_rounds():
    rig = scheduling(1)
    rig.publish_all(*plans("@every 10s", 5000))
    contents = rig.machine.contents
    rig.world.advance(9.95)
    assert rounds_until(rig, lambda: contents.last_seq == 10_000) <= 4


def test_delayed_messages_keep_up_with_many_slices_of_them_in_each_round():
    rig = scheduling(1, limits=SLICED)
    numbers, each_round = count(), 20 * SLICE
    for _ in range(40):
        subjects = [f"s.plan.{next(numbers)}" for _ in range(each_round)]
        rig.send(*[(*plan(at(rig, 1), subject)[:3], "") for subject in subjects])
        slow_round(rig)
    waiting = rig.machine.contents.select([b"s.plan.*"])
    assert len(waiting) <= 1.5 / ROUND_S * each_round


def lines_per_firing(schedules):
    """Count the lines of Python that run while so many schedules each fire once."""
    rig, lines = scheduling(1, limits=Limits(slice_size=64, bucket_ids=1024)), count()
    rig.publish_all(*plans("@every 10s", schedules))

    def trace(frame, event, argument):
        next(lines)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        rig.world.advance(11)
    finally:
        sys.settrace(before)
    assert rig.machine.contents.count == 2 * schedules
    return next(lines) / schedules


@pytest.mark.interpreted
def test_a_firing_costs_the_same_among_ten_times_the_schedules():
    assert lines_per_firing(3000) <= 1.1 * lines_per_firing(300)


def test_a_checkpoint_has_only_the_schedules_that_have_fired_to_write_again():
    rig = scheduling(1, limits=SLICED)
    rig.publish_all(*plans("@every 1h", 1280), plan("@every 1s"))
    before = rig.machine.snapshot().parts.keys()
    table = rig.machine.contents.index.saved.parts().keys()
    rig.world.advance(3)
    after = rig.machine.snapshot()
    assert len(after.state) < 2000
    assert (len(before - table), len(after.parts.keys() - before)) == (21, 1)


def test_large_scheduled_messages_go_a_few_entries_at_a_time():
    rig = scheduling(1, limits=Limits(entry_bytes=4000))
    rig.publish_all(*(plan("@every 10s", f"s.plan.{n}", bytes(1500)) for n in range(40)))
    raft = rig.world.replica("S", "a").driver.raft
    rig.world.stalled_disks = {"a"}
    rig.world.advance(10.6)
    assert 0 < raft.last_index - raft.commit_index <= 3
    rig.world.stalled_disks = set()
    assert rig.live() == list(range(1, 81))
