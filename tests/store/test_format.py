"""`format_1.zip` is a replica's directory as format 1 wrote it. It must open for good."""

from pathlib import Path
from zipfile import ZipFile

from jetray.raft.entry import Entry, EntryKind
from jetray.store.checkpoint.manifest import Checkpoint
from jetray.store.hard_state_file import HardStateFile
from tests.store.fragile_disk import FragileDisk
from tests.store.model import EVERYTHING, rows
from tests.store.rig import Rig, payload


def test_a_directory_of_format_1_opens_whole():
    disk = FragileDisk()
    with ZipFile(Path(__file__).with_name("format_1.zip")) as archive:
        for name in archive.namelist():
            disk.write(name, 0, archive.read(name))
    kinds = {name.split(".")[1] for name in disk.names() if name[0] == "0"}
    assert kinds == {"log", "msg", "idx", "part", "fix", "tail"}
    store = Rig(disk).store
    expected = {seq: (seq * 1000, b"s", b"", payload(seq)) for seq in (5, 10, *range(11, 21))}
    expected[30] = (30_000, b"a", b"NATS/1.0\r\n\r\n", b"first")
    expected[32] = (30_000, b"b", b"", b"second")
    assert (store.loss, store.checkpoint) == (None, Checkpoint(21, 1, b"members", b"state"))
    assert store.read_parts() == {"part": b"the part"}
    assert rows(store.messages.read(store.messages.live, EVERYTHING)) == expected
    assert store.entries(22, 99, EVERYTHING) == [Entry(22, 2, EntryKind.COMMAND, b"kept")]
    assert HardStateFile(disk).data == b"ballot"
