"""What opening, searching and removing cost, in units of work, and that they stay right."""

from random import Random

import pytest

from jetray.protocol.subjects import matches
from jetray.replica.limits import Limits as ReplicaLimits
from jetray.store.store import Store
from jetray.stream.limits import UNSAVED_SLICES, Limits
from jetray.stream.state import search
from jetray.stream.state.subjects.filters import SubjectFilter
from jetray.stream.state.subjects.seq_lists import unpacked
from tests.stream.rig import StreamRig, message

SLICE = 8
SAVED = UNSAVED_SLICES * SLICE


def filled(subjects, replicas=1, limits=None, **config):
    rig = StreamRig(replicas, limits, driver_limits=ReplicaLimits(turn_work=64), **config)
    put(rig, subjects)
    return rig


def put(rig, subjects):
    rig.publish_all(*[message(subject, reply="") for subject in subjects])
    rig.world.advance(3)


def finished(contents, steps):
    """Return the result of a search, and the work that it took."""
    before = contents.messages.work.units
    with pytest.raises(StopIteration) as done:
        while True:
            next(steps)
    return done.value.value, contents.messages.work.units - before


def check_table(contents):
    expected = {}
    for seq, subject in zip(contents.live, contents.messages.subjects(contents.live), strict=True):
        expected.setdefault(subject, []).append(seq)
    slices = contents.table.scan(SubjectFilter(b">"), 1000)
    held = [(subject, list(unpacked(seqs))) for found, _ in slices for subject, seqs in found]
    assert held == sorted(expected.items())
    assert contents.size_bytes == contents.size_of_stored(contents.live)


def saved_parts(rig):
    store = rig.world.hosts["a"].replicas["S"].store
    return {name: part for name, part in store.read_parts().items() if name.startswith("subjects")}


def test_opening_loads_the_saved_table_and_indexes_only_later_messages():
    rig = filled([f"s.secret{n % 100}" for n in range(20_000)], limits=Limits(slice_size=SLICE))
    put(rig, ["s.later"] * 10)
    rig.restart_all()
    contents = rig.machine.contents
    assert contents.index.saved.last_seq == 20_000
    assert contents.messages.work.units < 20_000 / 4
    assert not any(b"secret" in part for part in saved_parts(rig).values())
    check_table(contents)


def test_the_saved_table_leaves_the_disk_with_its_messages():
    rig = filled([f"s.{n}" for n in range(2 * SAVED)], limits=Limits(slice_size=SLICE))
    assert saved_parts(rig)
    rig.api("PURGE", keep=SAVED // 2)
    rig.world.advance(5)
    assert not saved_parts(rig)


@pytest.mark.interpreted
def test_a_table_that_has_lost_a_part_is_rebuilt(monkeypatch):
    rig = filled([f"s.{n}" for n in range(4 * SAVED)], limits=Limits(slice_size=SLICE))
    _, lost, *_ = saved_parts(rig)
    read_parts = Store.read_parts
    monkeypatch.setattr(
        Store, "read_parts", lambda store: {k: v for k, v in read_parts(store).items() if k != lost}
    )
    rig.restart_all()
    check_table(rig.machine.contents)


@pytest.mark.parametrize("seed", range(6))
def test_the_table_matches_the_messages_through_removals_saves_and_restarts(seed):
    random, loaded = Random(seed), 0
    names = [f"s.{n % 3}.{n}" for n in range(random.choice([2, 40, 3000]))]
    rig = filled([], 3, Limits(slice_size=2), max_msgs_per_subject=random.choice([-1, 400]))
    for _ in range(12):
        rig.send(*[message(name, reply="") for name in random.choices(names, k=400)])
        count, text = rig.machine.contents.count, random.choice(["s.0.*", "s.*.1", names[0]])
        rig.api("PURGE", **random.choice([{"keep": count + 300}, {"filter": text}]))
        rig.world.advance(random.choice([0, 0, 3]))
        if random.random() < 0.4:
            rig.restart_all()
            loaded += bool(rig.machine.contents.index.saved.last_seq)
        contents = rig.machine.contents
        subjects = dict(zip(contents.live, contents.messages.subjects(contents.live), strict=True))
        found, _ = finished(contents, search.all_matches(contents, text.encode()))
        assert list(found) == [seq for seq in subjects if matches(text.encode(), subjects[seq])]
        bound = contents.last_seq - random.randint(0, 200)
        lasts = {subject: seq for seq, subject in subjects.items() if seq <= bound}
        found, _ = finished(contents, search.last_per_subject(contents, [b"s.*.*"], bound))
        assert list(found) == sorted(lasts.values())
    rig.live()
    for machine in rig.machines():
        check_table(machine.contents)
    assert loaded


@pytest.fixture(scope="module")
def devices():
    names = [f"s.t{n // 2000}.d{n // 200 % 10}.e{n % 200}" for n in range(20_000)]
    return filled(names + names[:5000]).machine.contents


@pytest.mark.parametrize("count", [1, 16, 128])
def test_filters_share_one_pass_by_column(devices, count):
    wanted = SubjectFilter(*[b"s.*.*.e%d" % n for n in range(count)])
    found, units = finished(devices, devices.find(wanted, devices.live.copy()))
    assert len(found) == 125 * count
    assert units < devices.count / 10


@pytest.mark.parametrize(("text", "count"), [(b"s.>", 25_000), (b"s.t9.d1.*", 200)])
def test_a_filter_that_matches_all_or_few_costs_what_it_matches(devices, text, count):
    found, units = finished(devices, search.all_matches(devices, text))
    assert len(found) == count
    assert units < 300


def test_a_watcher_starts_without_looking_at_every_key(devices):
    found, units = finished(devices, search.last_per_subject(devices, [b"s.>"], 24_990))
    assert list(found) == [*range(4991, 24_991)]
    assert units < 100
