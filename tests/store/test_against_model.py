"""Seeded runs of every operation, under crashes, a full disk and damage."""

import os

import pytest

from jetray.store.errors import Damaged
from jetray.store.store import Store
from tests.store.fragile_disk import Died
from tests.store.model import EVERYTHING, TINY, Model, check_messages, fail, read_log, replay

SEEDS = range(int(os.environ.get("JETRAY_STORE_SEEDS", "25")))


@pytest.mark.parametrize("seed", SEEDS)
def test_crashes_lose_nothing_that_was_promised(seed):
    model = Model(seed)
    random, disk = model.random, model.disk
    for _ in range(15):
        disk.dies_at = disk.changes + random.randrange(random.choice([10, 150]))
        with pytest.raises(Died):
            while True:
                model.act()
                if random.random() < 0.02:
                    model.check()
        random.choice([disk.kill, disk.lose_power])()
        model.reopen()


@pytest.mark.parametrize("seed", sorted({*SEEDS[::5], 179}))  # 179 loses a marked entry
def test_what_was_erased_or_purged_leaves_the_files_whenever_a_crash_comes(seed):
    model = Model(seed)
    random, disk = model.random, model.disk
    for _ in range(5):
        disk.dies_at = disk.changes + random.randrange(200)
        with pytest.raises(Died):
            while True:
                model.act()
        random.choice([disk.kill, disk.lose_power])()
        model.reopen()
    while model.applied < len(model.log) or model.machine.batch:
        if model.applied == len(model.log):
            model.append()
        model.apply()
    model.store.erase_purged()
    for _ in range(5):
        model.apply()
        disk.run_pending()
        model.store.continue_erasing()
    assert not model.store.messages.marks.erased
    files = [disk.read(name, 0, disk.size(name)) for name in disk.names()]
    assert [each for each in model.machine.must_leave if any(each in data for data in files)] == []


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 12])
def test_power_may_fail_at_every_single_change(seed):
    for dies_at in range(200):
        model = Model(seed)
        model.disk.dies_at = dies_at
        with pytest.raises(Died):
            while True:
                model.act()
        model.disk.random.seed(dies_at)
        model.disk.lose_power()
        model.reopen()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_disk_that_fills_and_empties_loses_nothing(seed):
    model = Model(seed)
    random, disk = model.random, model.disk
    for _ in range(12):
        disk.capacity_bytes = disk.used_bytes + random.choice([0, 200, 2000, 1 << 30])
        for _ in range(60):
            model.act(install=False)
        model.check()
        if random.random() < 0.3:
            random.choice([disk.kill, disk.lose_power])()
            model.reopen()


def damage(disk, name, random):
    how = random.choice(["flip", "flip", "cut", "lose"])
    if how == "lose" or not disk.size(name):
        disk.lose(name)
    else:
        getattr(disk, how)(name, random.randrange(disk.size(name)))


def mend(store, disk, peer):
    for _ in range(2 * len(disk.files) + 5):
        store.scrub(EVERYTHING)
        disk.run_pending()
    while damaged := store.damaged:
        store.repair(peer.export_copies(damaged, 100))
        assert store.damaged < damaged
    disk.run_pending()


def worked_model(seed):
    model = Model(seed)
    for _ in range(model.random.choice([40, 400, 700])):
        model.act()
    model.rest()
    return model


@pytest.mark.parametrize("seed", SEEDS)
def test_damage_to_any_one_file_is_mended_or_reported(seed):
    model = worked_model(seed)
    random, peer = model.random, Store(model.disk.clone(), fail, TINY)
    index = peer.checkpoint.index if peer.checkpoint else 0
    expected = replay(model.log[:index]).rows
    for name in model.disk.names() * 2:
        disk = model.disk.clone()
        damage(disk, name, random)
        store = Store(disk, fail, TINY)
        assert store.checkpoint == peer.checkpoint
        assert store.read_parts() == peer.read_parts()
        check_messages(store.messages, expected, random, readable=False)
        if store.loss is None:
            assert store.last_index == len(model.log)
        else:
            assert name.endswith(".log") and store.loss.first_index == store.last_index + 1
        mend(store, disk, peer)
        check_messages(store.messages, expected, random)
        entries = None
        while entries is None:
            base_index = store.base_index
            try:
                entries = read_log(store)
            except Damaged:
                assert base_index < store.base_index <= index
        assert entries == model.log[store.base_index : store.last_index]
        disk.lose_power()
        reopened = Store(disk, fail, TINY)
        assert reopened.loss == store.loss
        check_messages(reopened.messages, expected, random)


@pytest.mark.parametrize("seed", SEEDS)
def test_salvage_after_any_damage_leaves_a_sound_store_of_true_messages(seed):
    model = worked_model(seed)
    random, logs = model.random, [model.log, *model.earlier_logs]
    for _ in range(10):
        disk = model.disk.clone()
        for name in random.sample(disk.names(), random.randint(1, len(disk.files))):
            damage(disk, name, random)
        store = Store(disk, fail, TINY)
        store.salvage()
        assert store.loss is None
        disk.run_pending()
        disk.lose_power()
        store = Store(disk, fail, TINY)
        assert store.loss is None and not store.damaged
        index = store.checkpoint.index if store.checkpoint else 0
        expected = replay(model.log[:index]).rows
        kept = {seq: expected[seq] for seq in store.messages.live}
        check_messages(store.messages, kept, random)
        for start in range(index + 1, store.last_index + 1) if index else ():
            (entry,) = store.entries(start, start + 1, 0)
            assert entry.data == b"" or any(entry in log for log in logs)
