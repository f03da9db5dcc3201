"""The blocks that hold a group's values and outputs, whole and damaged."""

from random import Random

import pytest
from cramjam import snappy
from msgspec.structs import replace

from jetray.backup.format.archive import (
    END_MARK,
    ArchivedConsumer,
    ArchivedConsumerState,
    ArchiveReader,
    SequencePair,
    encode_batch,
)
from jetray.backup.format.compression import BadBackup, compress, extension
from jetray.backup.format.group_records import (
    ArchivedKeyedState,
    ArchivedOutput,
    ArchivedValue,
    GroupRecords,
    encode_records,
)
from jetray.wire.batch import StoredBatch
from tests.backup.samples import archive, rows_of

ROWS = [(1, 1000, b"s.a", b"", b"message")]
VALUE = ArchivedValue(b"key", b"value", 1000, 0)
OUTPUT = ArchivedOutput("OUT", b"out.a", b"NATS/1.0\r\nA: b\r\n\r\n", b"output")
BLOCKS = encode_records(GroupRecords("G", [VALUE], [OUTPUT]))


def with_blocks(blocks, last_seq=None):
    """An archive whose head says that G has one value, and one output for OUT."""
    keyed = ArchivedKeyedState(1, {"OUT": 1})
    state = ArchivedConsumerState(SequencePair(), SequencePair(), jetray_keyed=keyed)
    data = archive(ROWS, {"G": ArchivedConsumer({"name": "G"}, state)}, last_seq)
    return data.removesuffix(END_MARK) + blocks + END_MARK


def records_of(data, chunk_bytes=1 << 20):
    reader, found = ArchiveReader(), []
    for start in range(0, len(data), chunk_bytes):
        parts = reader.parts(data[start : start + chunk_bytes])
        found += [each for each in parts if isinstance(each, GroupRecords)]
    reader.finish()
    return found


def with_output(**changes):
    return encode_records(GroupRecords("G", [VALUE], [replace(OUTPUT, **changes)]))


@pytest.mark.parametrize("chunk_bytes", [1, 7, 1 << 20])
def test_records_are_read_however_the_archive_is_cut(chunk_bytes):
    assert records_of(with_blocks(BLOCKS), chunk_bytes) == [GroupRecords("G", [VALUE], [OUTPUT])]
    assert rows_of(with_blocks(BLOCKS), chunk_bytes) == ROWS


def test_an_output_may_be_larger_than_any_block():
    payload = Random(1).randbytes(17 << 20)
    assert records_of(with_blocks(with_output(payload=payload)))[0].outputs[0].payload == payload


def test_another_snappy_reader_sees_no_records():
    whole, bare = (bytes(snappy.decompress(with_blocks(each))) for each in (BLOCKS, b""))
    assert whole == bare


def test_no_flipped_bit_changes_a_record_unnoticed():
    intact = records_of(with_blocks(BLOCKS))
    for bit in range(8 * len(BLOCKS)):
        damaged = bytearray(BLOCKS)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            assert records_of(with_blocks(bytes(damaged))) == intact
        except BadBackup as error:
            assert "at byte" in str(error) or "group" in str(error)


LATE_MESSAGE = encode_batch(StoredBatch([2], [2000], [b"s.a"], [b""], [b""]))
FAULTS = {
    "has 0 of its 1 values and 0 of its 1 outputs": b"",
    "more values or outputs": BLOCKS + BLOCKS,
    "not among its groups": encode_records(GroupRecords("other", [VALUE], [])),
    "unreadable": encode_records(GroupRecords("G", [replace(VALUE, key=b"")], [OUTPUT])),
    "larger than any allowed": extension(compress(b"\xff" * 4)),
    "cut short": BLOCKS + extension(compress(b"\x09\0\0\0")),
    "invalid subject": with_output(subject=b"out.>"),
    "no commit may have": with_output(headers=b"NATS/1.0\r\nNats-Rollup: all\r\n\r\n"),
    "a message follows": BLOCKS + LATE_MESSAGE,
    "out of place": END_MARK + BLOCKS,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(fault):
    with pytest.raises(BadBackup, match=fault):
        records_of(with_blocks(FAULTS[fault], last_seq=2))
