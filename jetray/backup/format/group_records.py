"""The values and waiting outputs of groups with state, as a backup holds them.

They follow the messages, in blocks that Snappy framing lets other readers skip, so nats-server can
still restore the archive. The blocks' bodies join into a second Snappy stream, which has its own
checksums. In that, each `GroupRecords` is MessagePack, after its length in four bytes.

The archive's head says how many records each group has. So a backup that has lost them, as one does
when another tool rewrites it, is refused. Times are on the wall clock.
"""

from collections.abc import Iterator
from typing import Annotated

from msgspec import DecodeError, Meta, Struct, field, msgpack

from jetray.backup.format import limits
from jetray.backup.format.compression import BadBackup, Decompressor, compress, extension
from jetray.protocol.api.api_json import NAME_BYTES, is_valid_name
from jetray.protocol.api.commit_api import MAX_TTL_NS, VALUE_BYTES
from jetray.protocol.api.group_api import KEY_BYTES
from jetray.protocol.publish_headers import MAX_HEADER_BYTES
from jetray.protocol.subjects import is_valid_literal

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]

_LENGTH_BYTES = 4


class ArchivedValue(Struct, array_like=True, gc=False):
    """One key's value."""

    key: Annotated[bytes, Meta(min_length=1, max_length=2 * KEY_BYTES)]
    data: Annotated[bytes, Meta(max_length=VALUE_BYTES)]
    updated_ns: Annotated[int, Meta(ge=0, le=limits.LATEST_NS)]
    expiry_ns: Annotated[int, Meta(ge=0, le=limits.LATEST_NS + MAX_TTL_NS)]  # 0 for never


class ArchivedOutput(Struct, array_like=True, gc=False):
    """An output that its stream may not have stored yet."""

    stream: str
    subject: Annotated[bytes, Meta(max_length=limits.NAME_BYTES)]
    headers: Annotated[bytes, Meta(max_length=MAX_HEADER_BYTES)]
    payload: bytes


class GroupRecords(Struct, array_like=True, gc=False):
    """Some of one group's values and outputs. Each stream's outputs are in order."""

    group: str
    values: Annotated[list[ArchivedValue], Meta(max_length=limits.RUN_RECORDS)]
    outputs: Annotated[list[ArchivedOutput], Meta(max_length=limits.RUN_RECORDS)]


class AckedMeanwhile(Struct):
    """Tells which messages of a WorkQueue's backup its group had finished by the time it was read.

    They are `seqs`, and those above `after_seq` that the group had passed and no longer needs.
    """

    after_seq: Count = field(name="after_seq")
    seqs: list[Count] = field(name="seqs")


class ArchivedKeyedState(Struct, omit_defaults=True):
    """What an archive's head says of a group with state: how many records follow the messages."""

    values: Count = field(name="values")
    # How many outputs wait for each stream that the group has sent any.
    outputs: dict[str, Count] = field(name="outputs")
    acked: AckedMeanwhile | None = field(name="acked", default=None)

    @property
    def output_count(self) -> int:
        return sum(self.outputs.values())


decode_records = msgpack.Decoder(GroupRecords).decode


def encode_records(records: GroupRecords) -> bytes:
    """Encode records as blocks of an archive."""
    body = msgpack.encode(records)
    return extension(compress(len(body).to_bytes(_LENGTH_BYTES, "little") + body))


class RecordsReader:
    """Decodes and checks the records of one archive. Its faults are raised as `BadBackup`."""

    def __init__(self, expected: dict[str, ArchivedKeyedState]) -> None:
        self._expected = expected
        self._found = {name: ArchivedKeyedState(0, {}) for name in expected}
        self._decompressor = Decompressor()
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[GroupRecords]:
        """Yield the records that the body of a block completes."""
        buffer = self._buffer
        for block in self._unpacked(data):
            buffer += block
            while len(buffer) >= _LENGTH_BYTES:
                end = _LENGTH_BYTES + int.from_bytes(buffer[:_LENGTH_BYTES], "little")
                if end > limits.RECORDS_BYTES:
                    raise BadBackup("a group's values declare a size larger than any allowed")
                if len(buffer) < end:
                    break
                records = self._checked(bytes(buffer[_LENGTH_BYTES:end]))
                del buffer[:end]
                yield records

    def finish(self, skipped_groups: tuple[str, ...]) -> None:
        """Check that every group has all its records, but for those that nobody will restore."""
        if self._buffer or self._decompressor.unfinished:
            raise BadBackup("a group's values are cut short")
        for name, expected in self._expected.items():
            found = self._found[name]
            counts = found.values, found.output_count
            if name not in skipped_groups and counts != (expected.values, expected.output_count):
                raise BadBackup(
                    f"group {name!r} has {found.values} of its {expected.values} values and"
                    f" {found.output_count} of its {expected.output_count} outputs, as when a tool"
                    " other than `jetray backup` has edited the backup"
                )

    def _unpacked(self, data: bytes) -> Iterator[bytes]:
        try:
            yield from self._decompressor.feed(data)
        except BadBackup:  # whose offset is not one in the file
            raise BadBackup("a block of a group's values is damaged") from None

    def _checked(self, body: bytes) -> GroupRecords:
        try:
            records = decode_records(body)
        except (DecodeError, UnicodeError, RecursionError) as error:
            raise BadBackup(f"a group's values are unreadable: {error}") from None
        name, outputs = records.group, records.outputs
        if name not in self._expected:
            raise BadBackup(f"it has values of {name!r}, which is not among its groups with state")
        expected, found = self._expected[name], self._found[name]
        found.values += len(records.values)
        for output in outputs:
            found.outputs[output.stream] = found.outputs.get(output.stream, 0) + 1
        streams = {output.stream for output in outputs}
        if found.values > expected.values or any(
            found.outputs[each] > expected.outputs.get(each, 0) for each in streams
        ):
            raise BadBackup(f"group {name!r} has more values or outputs than its state says")
        if not all(is_valid_name(each) and len(each.encode()) <= NAME_BYTES for each in streams):
            raise BadBackup(f"an output of group {name!r} names no valid stream")
        if not all(map(is_valid_literal, {output.subject for output in outputs})):
            raise BadBackup(f"an output of group {name!r} has an invalid subject")
        if not all(map(_may_be_committed, {output.headers for output in outputs} - {b""})):
            raise BadBackup(f"an output of group {name!r} has headers that no commit may have")
        return records


def _may_be_committed(block: bytes) -> bool:
    """Whether a header block is well formed, and has no `Nats-*` header to steer a stream."""
    if not block.startswith(b"NATS/1.0\r\n") or not block.endswith(b"\r\n\r\n"):
        return False
    return not any(line.lstrip().startswith(b"nats-") for line in block.lower().splitlines())
