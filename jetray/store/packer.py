"""Writes a packed segment: runs of live messages that are no longer entries of the log."""

from collections.abc import Iterator

from cramjam import snappy

from jetray.raft.entry import Kind
from jetray.store.disk import Disk
from jetray.store.limits import PACKED_RUN_BYTES, PACKED_RUN_MESSAGES
from jetray.store.messages import Messages
from jetray.store.records import COMPRESSED, frame
from jetray.store.run import decode_head, encode_run
from jetray.store.table import Table


def live_runs(messages: Messages) -> Iterator[bytes]:
    """Every live message, in order, as short encoded runs. Raises `Damaged`."""
    for _, part in messages.split(messages.live):
        seqs, start, step = part.to_array(), 0, PACKED_RUN_MESSAGES
        while start < len(seqs):
            batch = messages.read(seqs[start : start + step], PACKED_RUN_BYTES)
            start += len(batch.seqs)
            step = min(2 * len(batch.seqs), PACKED_RUN_MESSAGES)
            yield encode_run(batch.as_run())


def pack(disk: Disk, table: Table, run: bytes) -> None:
    """Append an encoded run to a packed table and to its file."""
    data = min(run, bytes(snappy.compress_raw(run)), key=len) if table.compressed else run
    record = frame(table.file, Kind.MESSAGES if data is run else COMPRESSED, 0, 0, data) + data
    disk.write(table.name, table.end, record)
    table.add(decode_head(run), table.end, table.end + len(record))
