"""The `Nats-Stream-Source` header, which says where a sourced message came from.

Its value is `<origin> <sequence> <filter> <destination> <subject> <identity>`. A message has only
that of its last hop. Earlier hops between servers are kept as `Jetray-Via`, to reveal a cycle.
"""

import re

from xxhash import xxh32_hexdigest

from jetray.protocol import headers
from jetray.protocol import publish_headers as hdr
from jetray.protocol.api.stream_sources import StreamSource

VIA = b"Jetray-Via"

_REMOTE_HOP = re.compile(rb"(?<=\n)%b(?=: [^ :\r]+:)" % hdr.STREAM_SOURCE)
_HOP = re.compile(
    rb"\n(?:%b|%b): ([^ \r]+):[^ \r]+ [^\r]* ([^ \r]+) (\w+)(?=\r)" % (hdr.STREAM_SOURCE, VIA)
)


def remote_identity(created: str) -> str:
    """The identity of a stream on another server, from the `created` in its info."""
    return xxh32_hexdigest(created.encode())


def keep_remote_hop(block: bytes) -> bytes:
    """Rename the header to `Jetray-Via` if it names a stream on another server."""
    return _REMOTE_HOP.sub(VIA, block)


def with_source(
    source: StreamSource, identity: str, seqs: list[int], subjects: list[bytes], blocks: list[bytes]
) -> list[bytes]:
    """Return the blocks, each with its message's `Nats-Stream-Source` header added."""
    name, _, rules = source.key.encode().replace(b"%", b"%%").partition(b" ")
    line = b"%b: %b %%d %b %%b %b\r\n\r\n" % (hdr.STREAM_SOURCE, name, rules, identity.encode())
    template = b"%b\r\n" + line
    heads = [block.rstrip(b"\r\n") or headers.VERSION for block in blocks]
    return list(map(template.__mod__, zip(heads, seqs, subjects, strict=True)))


def source_pattern(source: StreamSource) -> re.Pattern[bytes]:
    """A pattern that finds the header of this source in a block."""
    name, _, rules = map(re.escape, source.key.encode().partition(b" "))
    return re.compile(rb"\n%b: %b \d+ %b[ \r]" % (hdr.STREAM_SOURCE, name, rules))


def was_sourced_from(block: bytes, stream: str, subject: bytes, identity: str) -> bool:
    """Whether another server once copied the message from this stream, under this subject."""
    return (stream.encode(), subject, identity.encode()) in _HOP.findall(block)
