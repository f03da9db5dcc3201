"""The outer layer of a backup. jetray writes Snappy framing, and reads that and its superset S2.

No block but an `ExtensionBlock` is yielded before its checksum has been checked.
"""

from collections.abc import Iterator

from cramjam import DecompressionError, snappy
from google_crc32c import value as crc32c

from jetray.backup.format.limits import BLOCK_BYTES
from jetray.backup.format.loops import expand_s2

_IDENTIFIERS = (b"\xff\x06\0\0sNaPpY", b"\xff\x06\0\0S2sTwO")
_KINDS = _COMPRESSED, _PLAIN, _INDEX, _PADDING, _IDENTIFIER = 0, 1, 0x99, 0xFE, 0xFF
_EXTENSION = 0xCA  # jetray's own, among the kinds that Snappy framing has readers skip
_EXTENSION_BYTES = 1 << 20
_PADDING_BYTES = 1 << 16
_LENGTH_BYTES = 4  # of the unpacked length of the largest block


class BadBackup(Exception):
    """A backup cannot be read, written or used. The text says what is wrong, and where."""


class ExtensionBlock(bytes):
    """The body of a block that only jetray reads. It must bring its own checksum."""


def compress(data: bytes | bytearray) -> bytes:
    """Compress data as Snappy frames. Results may be joined end to end."""
    return bytes(snappy.compress(data)) if data else b""


def padding(size_bytes: int) -> bytes:
    """Return frames that every reader skips, with a total size of `size_bytes`, at least 4."""
    count, rest = divmod(size_bytes - 4, _PADDING_BYTES)
    sizes = [rest] + [_PADDING_BYTES - 4] * count
    return b"".join(b"\xfe" + size.to_bytes(3, "little") + bytes(size) for size in sizes)


def extension(data: bytes) -> bytes:
    """Return frames that other readers skip, and from which `Decompressor` yields this data."""
    parts = [data[at : at + _EXTENSION_BYTES] for at in range(0, len(data), _EXTENSION_BYTES)]
    return b"".join(b"%c%b%b" % (_EXTENSION, len(p).to_bytes(3, "little"), p) for p in parts)


class Decompressor:
    """Decompresses a Snappy or S2 stream that arrives in chunks."""

    def __init__(self) -> None:
        self.offset = 0  # in the file, of the block being read
        self._buffer = bytearray()

    @property
    def unfinished(self) -> bool:
        return bool(self._buffer)

    def feed(self, chunk: bytes) -> Iterator[bytes]:
        """Yield each block that this chunk completes, checked and decompressed."""
        buffer = self._buffer
        buffer += chunk
        if not self.offset and not any(each.startswith(buffer[:10]) for each in _IDENTIFIERS):
            raise BadBackup("it is not a JetStream backup")
        while len(buffer) >= 4:
            kind, size = buffer[0], 4 + int.from_bytes(buffer[1:4], "little")
            if kind not in _KINDS and kind != _EXTENSION:
                raise BadBackup(f"there is no block at byte {self.offset}")
            if len(buffer) < size:
                return
            if kind <= _PLAIN:
                yield self._unpack(kind, bytes(buffer[4:8]), bytes(buffer[8:size]))
            elif kind == _EXTENSION:
                yield ExtensionBlock(buffer[4:size])
            elif (kind == _IDENTIFIER and buffer[:size] not in _IDENTIFIERS) or (
                kind == _PADDING and buffer.count(0, 4, size) != size - 4
            ):  # these have no checksum, and a wrong length would hide the blocks after them
                raise BadBackup(f"there is no block at byte {self.offset}")
            del buffer[:size]
            self.offset += size

    def _unpack(self, kind: int, checksum: bytes, body: bytes) -> bytes:
        try:
            data = _expand(body) if kind == _COMPRESSED else body
        except ValueError as error:
            raise BadBackup(f"{error}, at byte {self.offset}") from None
        crc = crc32c(data)
        masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
        if checksum != masked.to_bytes(4, "little"):
            raise BadBackup(f"the block at byte {self.offset} fails its checksum")
        return data


def _expand(block: bytes) -> bytes:
    size = 0
    for at, byte in enumerate(block[:_LENGTH_BYTES]):
        size |= (byte & 127) << 7 * at
        if byte < 128 and size <= BLOCK_BYTES:
            try:
                return bytes(snappy.decompress_raw(block))
            except DecompressionError:  # it may use S2's repeats
                return bytes(expand_s2(block, at + 1, size))
    raise ValueError("a compressed block declares a size larger than any allowed")
