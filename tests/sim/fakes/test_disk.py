"""The fake disk must be as harsh as its contract allows, and no harsher."""

from types import SimpleNamespace

from tests.sim.fakes.disk import Drive, Mount, Volume
from tests.sim.fakes.world import World


def after_power_loss(use):
    """Every state that many seeds leave a directory in."""
    states = set()
    for seed in range(300):
        world = World(seed)
        process = SimpleNamespace(
            world=world, alive=True, call_soon=lambda event: event(), maybe_crash=lambda: None
        )
        volume = Volume(world)
        disk = Mount(volume, Drive(0.001), process)

        def sync(names, directory, world=world, disk=disk, meanwhile=lambda: None):
            disk.sync(names, directory, lambda error: None)
            meanwhile()
            world.advance(1)

        use(disk, sync)
        volume.lose_power()
        states.add(tuple((name, disk.read(name, 0, 99)) for name in disk.names()))
    return states


def test_what_was_synced_survives():
    def use(disk, sync):
        disk.write("f", 0, b"abc")
        sync(["f"], True)

    assert after_power_loss(use) == {(("f", b"abc"),)}


def test_a_synced_file_may_vanish_until_its_directory_is_synced():
    def use(disk, sync):
        disk.write("f", 0, b"abc")
        sync(["f"], False)

    assert after_power_loss(use) == {(), (("f", b"abc"),)}


def test_a_write_during_a_sync_is_lost_kept_or_torn():
    def use(disk, sync):
        disk.write("f", 0, b"old")
        sync(["f"], True, meanwhile=lambda: disk.write("f", 3, b"new"))

    contents = {content for ((_, content),) in after_power_loss(use)}
    assert {b"old", b"oldnew", b"oldn", b"old\0\0\0"} <= contents
    assert all(content.startswith(b"old") for content in contents)


def test_a_rename_may_outlast_the_bytes_that_were_not_synced():
    def use(disk, sync):
        disk.write("f", 0, b"old")
        sync(["f"], True)
        disk.write("new", 0, b"new")
        disk.rename("new", "f")

    assert {(("f", b"old"),), (("f", b"new"),), (("f", b""),)} <= after_power_loss(use)


def test_a_removed_file_may_come_back():
    def use(disk, sync):
        disk.write("f", 0, b"abc")
        sync(["f"], True)
        disk.remove("f")

    assert after_power_loss(use) == {(), (("f", b"abc"),)}
