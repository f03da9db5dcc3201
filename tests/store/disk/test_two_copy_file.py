"""The rules that every two-copy file shares, and each kind of file under each kind of harm."""

from itertools import permutations

import pytest

from jetray.store.disk.two_copy_file import SealedTwoCopyFile, TwoCopyFile
from jetray.store.errors import Damaged, UnknownFormat
from jetray.store.hard_state_file import HardStateFile
from tests.store.fragile_disk import FragileDisk
from tests.store.rig import Rig

HARMS = {
    "torn": lambda old, new: new[: len(new) // 2] + old[len(new) // 2 :],
    "cut short": lambda old, new: new[: len(new) // 2],
    "empty": lambda old, new: b"",
    "missing": lambda old, new: None,
    "stale": lambda old, new: old,
    "corrupt": lambda old, new: new[:30] + bytes([new[30] ^ 1]) + new[31:],
}


def read_newest(**copies):
    def read(name):
        if isinstance(copies[name], Exception):
            raise copies[name]
        return copies[name]

    file = TwoCopyFile(list(copies))
    return file, file.read_newest(read, rank=int)


@pytest.mark.parametrize("bad", [1, None, Damaged()])
@pytest.mark.parametrize(("good_name", "bad_name"), list(permutations("ab")))
def test_the_newest_intact_copy_is_read_and_the_other_is_written_first(bad, good_name, bad_name):
    file, value = read_newest(**dict(sorted({good_name: 2, bad_name: bad}.items())))
    assert (value, file.stale) == (2, [bad_name])
    assert list(file.in_turn()) == [bad_name, good_name]
    assert file.stale == []


def test_no_copy_is_no_value_but_damage_without_an_intact_copy_is_raised():
    assert read_newest(a=None, b=None)[1] is None
    with pytest.raises(Damaged, match="second"):
        read_newest(a=None, b=Damaged("second"))
    with pytest.raises(Damaged, match="first"):
        read_newest(a=Damaged("first"), b=Damaged("second"))


def test_an_error_that_is_not_damage_is_raised_even_beside_an_intact_copy():
    with pytest.raises(UnknownFormat):
        read_newest(a=2, b=UnknownFormat())


@pytest.mark.parametrize("written", [0, 1])
def test_the_copy_whose_write_was_given_up_comes_first_the_next_time(written):
    file = TwoCopyFile("ab")
    turns = file.in_turn()
    at_risk = [next(turns) for _ in range(written + 1)][-1]
    assert next(file.in_turn()) == at_risk


def content(disk, name):
    return disk.read(name, 0, disk.size(name))


def replace_content(disk, name, data):
    disk.remove(name)
    if data is not None:
        disk.write(name, 0, data)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(("name", "other"), list(permutations(["vote.a", "vote.b"])))
def test_a_bad_copy_of_the_hard_state_is_repaired_before_the_other_is_touched(harm, name, other):
    disk, versions = FragileDisk(), []
    file = HardStateFile(disk)
    for value in b"old", b"new":
        file.save(value, lambda error: None)
        disk.run_pending()
        versions.append(content(disk, name))
    replace_content(disk, name, HARMS[harm](*versions))
    disk.synced.clear()
    assert HardStateFile(disk).data == b"new"
    disk.run_pending()
    assert disk.synced == [other, ".", name, ".", other, "."]
    assert content(disk, name) == content(disk, other)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("copy", "ab")
@pytest.mark.parametrize("kind", ["manifest", "part"])
def test_a_bad_copy_of_a_checkpoints_file_loses_nothing_and_is_repaired(harm, copy, kind):
    rig, versions = Rig(), []
    for value in b"old", b"new":
        rig.publish(1)
        rig.save({value.decode(): lambda value=value: value}, state=value)
        stem = "checkpoint" if kind == "manifest" else rig.disk.named("part")[0][:-2]
        versions.append(content(rig.disk, f"{stem}.{copy}"))
    if kind == "part":  # which is written only once, so its older version is an unwritten file
        versions[0] = bytes(len(versions[1]))
    replace_content(rig.disk, f"{stem}.{copy}", HARMS[harm](*versions))
    store = rig.reopen()
    assert (store.checkpoint.state, store.read_parts()) == (b"new", {"new": b"new"})
    assert store.loss is None
    rig.disk.run_pending()
    file = SealedTwoCopyFile(rig.disk, stem)
    assert file.load() and not file.stale
