import importlib.util
import tracemalloc
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest
from cramjam import snappy
from hypothesis import given
from hypothesis import strategies as st

from jetray.backup.format import loops
from jetray.backup.format.archive import (
    END_MARK,
    ArchivedConsumer,
    ArchivedConsumerState,
    ArchiveReader,
    SequencePair,
    encode_batch,
    encode_record,
)
from jetray.backup.format.compression import BadBackup, compress, padding
from jetray.store.format.records import RECORD_HEADER_BYTES
from jetray.store.format.run import encode_as_run
from jetray.wire.batch import StoredBatch
from tests.backup.samples import archive, rows_of

_spec = importlib.util.spec_from_file_location("plain", Path(loops.__file__).with_name("loops.py"))
interpreted = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(interpreted)
both = pytest.mark.parametrize("module", [loops, interpreted], ids=["installed", "interpreted"])

ROWS = [(seq, seq * 1000, b"s.a", b"NATS/1.0\r\n\r\n" * (seq % 2), b"x" * seq) for seq in (1, 2, 9)]
CONSUMERS = {
    "c": ArchivedConsumer({"name": "c"}, ArchivedConsumerState(SequencePair(1, 1), SequencePair()))
}
messages = st.dictionaries(
    st.integers(1, 2**62),
    st.tuples(
        st.integers(0, 2**62),
        st.sampled_from([b"a", b"state.json", b"consumers/c", "é.b".encode()]),
        st.sampled_from([b"", b"NATS/1.0\r\nA: b\r\n\r\n"]),
        st.binary() | st.just(bytes(200_000)),
    ),
)


def plain(data):
    return bytes(snappy.decompress(data))


@given(messages, st.integers(1, 5000))
def test_what_is_written_is_read_however_it_is_cut_into_chunks(messages, chunk_bytes):
    rows = [(seq, *messages[seq]) for seq in sorted(messages)]
    assert rows_of(archive(rows, CONSUMERS), chunk_bytes) == rows


@given(messages.filter(bool), st.data())
def test_a_stored_run_is_encoded_as_a_batch_of_its_messages_is(messages, data):
    rows = [(seq, *messages[seq]) for seq in sorted(messages)]
    start = data.draw(st.integers(0, len(rows) - 1))
    stored, wanted = (StoredBatch(*map(list, zip(*rows[at:], strict=True))) for at in (0, start))
    record = bytes(RECORD_HEADER_BYTES) + encode_as_run(stored)
    assert encode_record(record, rows[start][0]) == (encode_batch(wanted), rows[-1][0])


@both
@pytest.mark.parametrize(
    ("header_size", "size", "at"), [(0, 4, 0), (0, 3, 1), (2, 1, 0), (0, 1, -1)]
)
def test_a_message_outside_its_run_is_refused(module, header_size, size, at):
    with pytest.raises(ValueError, match="outside its run"):
        module.join_stored_entries([1], [1], [b"a"], [header_size], [size], b"abc", at)


@both
@given(
    st.lists(st.tuples(st.integers(0, 2**64 - 1), st.integers(-(2**63), 2**63 - 1), st.binary()))
)
def test_entries_hold_every_64_bit_number(module, rows):
    seqs, times, texts = ([row[column] for row in rows] for column in range(3))
    data = bytes(module.join_entries(seqs, times, texts, texts, texts))
    assert data == interpreted.join_entries(seqs, times, texts, texts, texts)
    columns = [], [], [], [], []
    assert module.walk_entries(data, 0, len(rows), 1 << 20, 1 << 20, columns)[0] == len(data)
    assert columns == (seqs, times, texts, texts, texts)


@both
@pytest.mark.parametrize(
    ("repeat", "length"),
    [
        (b"\x01\0", 4),
        (b"\x11\0", 8),
        (b"\x15\0\x07", 15),
        (b"\x19\0\1\1", 517),
        (b"\x1d\0\1\0\0", 65541),
    ],
)
def test_a_repeat_copies_from_as_far_back_as_the_copy_before_it(module, repeat, length):
    block = b"\x08abc" + b"\x01\x03" + repeat
    assert module.expand_s2(block, 0, 7 + length) == (b"abc" * 30_000)[: 7 + length]


@both
@given(st.lists(st.sampled_from([b"a" * 70, b"abcdefgh"]) | st.binary(max_size=300)))
def test_snappy_blocks_unpack_as_the_library_unpacks_them(module, pieces):
    data = b"".join(pieces)
    block = bytes(snappy.compress_raw(data))
    start = next(at for at, byte in enumerate(block) if byte < 128) + 1
    assert module.expand_s2(block, start, len(data)) == data


def outcome(function, *arguments):
    try:
        return function(*arguments), arguments
    except ValueError as error:
        return str(error)


def test_both_builds_treat_garbage_alike():
    random = Random(1)
    for _ in range(3000):
        data = bytes(
            random.choices([0, 1, 2, 5, 0x15, 0x1D, 0x80, 0xFC, 0xFF], k=random.randrange(30))
        )
        size = random.randrange(40)
        assert outcome(loops.expand_s2, data, 0, size) == outcome(
            interpreted.expand_s2, data, 0, size
        )
        walked = [
            outcome(module.walk_entries, data, 0, 9, 200, 200, ([], [], [], [], []))
            for module in (loops, interpreted)
        ]
        assert walked[0] == walked[1]


def test_every_truncation_is_refused_with_its_place():
    data = archive(ROWS, CONSUMERS)
    for size in range(len(data)):
        with pytest.raises(BadBackup, match=r"cut short, at byte \d+"):
            rows_of(data[:size])


def test_no_flipped_bit_changes_a_message():
    data = archive(ROWS, CONSUMERS)
    for at in range(len(data)):
        for bit in range(8):
            with suppress(BadBackup):
                flipped = data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
                assert rows_of(flipped) == ROWS


def test_mutations_inside_sound_blocks_are_refused_or_read_in_little_memory():
    random, inside, refused = Random(2), plain(archive(ROWS, CONSUMERS)), 0
    tracemalloc.start()
    try:
        for _ in range(3000):
            data = bytearray(inside)
            for _ in range(random.randint(1, 3)):
                at = random.randrange(len(data))
                data[at : at + random.randrange(3)] = random.choice([b"\xff" * 4, b"\0", b"9", b""])
            try:
                rows_of(compress(bytes(data)))
            except BadBackup:
                refused += 1
        assert refused > 1500 and tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"PK\3\4 a zip file", "not a JetStream backup"),
        (compress(b"meta.inf" + bytes(600)), "restore it into nats-server 2.15"),
        (
            compress(b"x")[:10] + b"\0\x09\0\0" + bytes(4) + b"\xff\xff\xff\xff\x0f",
            "larger than any",
        ),
        (compress(b"NATSARC1\1\0\0\0\xff\xff\xff\x7f"), "larger than any"),
        (archive(ROWS[::-1], last_seq=9), "out of order"),
        (archive(ROWS, last_seq=5), "out of order"),
        (archive([(1, 1, b"a\r\nPUB b", b"", b"")]), "invalid subject"),
        (archive([(1, 1, b"a", b"junk", b"")]), "invalid headers"),
        (archive([(1, -1, b"a", b"", b"")]), "before 1970"),
        (archive([(1, 2**63 - 1, b"a", b"", b"")]), "after 2116"),
        (archive([(1, 1, b"a", b"NATS/1.0" + bytes(65_528), b"")]), "bytes of headers"),
        (archive(ROWS) + compress(b"\1"), "more after its end mark"),
        (archive(ROWS) + END_MARK, "more after its end mark"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_backup_is_refused_with_the_reason(data, words):
    with pytest.raises(BadBackup, match=words):
        rows_of(data)


@pytest.mark.parametrize("size", [4, 5, 65_539, 65_540, 200_000])
def test_padding_has_the_size_asked_for_and_is_skipped(size):
    data = archive(ROWS)
    assert len(padding(size)) == size
    assert rows_of(data[:10] + padding(size) + data[10:]) == ROWS


def test_the_head_is_known_before_any_message():
    reader = ArchiveReader()
    assert next(reader.feed(archive(ROWS, CONSUMERS))).seqs == []
    assert reader.head.consumers == CONSUMERS
