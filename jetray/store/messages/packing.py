"""Writes packed segments: files that hold only runs of live messages, and no log entries.

The runs are short, since reading one message reads its whole run.
"""

from collections.abc import Iterator

from cramjam import snappy

from jetray.raft.entry import EntryKind
from jetray.store.disk.interface import Disk
from jetray.store.format.records import COMPRESSED, record_header
from jetray.store.format.run import decode_head, encode_as_run
from jetray.store.limits import PACKED_RUN_BYTES, PACKED_RUN_MESSAGES
from jetray.store.messages.live import LiveMessages
from jetray.store.messages.table import MessageTable


def live_runs(messages: LiveMessages) -> Iterator[bytes]:
    """Every live message, in order, as short encoded runs. Raises `Damaged`."""
    for _, part in messages.by_table(messages.live):
        seqs, start, step = part.to_array(), 0, PACKED_RUN_MESSAGES
        while start < len(seqs):
            batch = messages.read(seqs[start : start + step], PACKED_RUN_BYTES)
            start += len(batch.seqs)
            step = min(2 * len(batch.seqs), PACKED_RUN_MESSAGES)
            yield encode_as_run(batch)


def append_run(disk: Disk, table: MessageTable, run: bytes) -> None:
    """Append an encoded run to a packed table and to its file."""
    data = min(run, bytes(snappy.compress_raw(run)), key=len) if table.compressed else run
    kind = EntryKind.MESSAGES if data is run else COMPRESSED
    record = record_header(table.file, kind, 0, 0, data) + data
    disk.write(table.name, table.end, record)
    table.add(decode_head(run), table.end, table.end + len(record))
