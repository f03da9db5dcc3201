"""What a stream that sources or mirrors another (the reader) and that origin send each other.

The reader asks for what follows a cursor that it keeps in its own log, so the origin remembers
nothing, and any envelope may be lost or repeated. Requests go through a gateway, which knows the
origin's leader; answers come directly.
"""

from collections.abc import Callable
from typing import get_args

from msgspec import Struct, field, msgpack
from xxhash import xxh64_hexdigest

from jetray.protocol.api.errors import ErrorBody
from jetray.protocol.api.stream_sources import StreamSource
from jetray.wire.batch import StoredBatch
from jetray.wire.stream_spec import StreamSpec

SOURCE_WAIT_S = 1.0  # the longest that an origin holds a fetch when it has nothing new
SOURCE_RETRY_S = 0.25  # before a fetch that failed is sent again


class _Wire(Struct, array_like=True, gc=False):
    """The base of the structs below. Their tags and field order are the wire format."""


class SourceConsumer(Struct, frozen=True):
    """The consumer by which a WorkQueue or interest origin keeps messages for a reader."""

    name: str
    metadata: dict[str, str]


def source_consumer_for(spec: StreamSpec, source: StreamSource, as_mirror: bool) -> SourceConsumer:
    """Return the consumer for one source of a stream.

    Streams of one name in several clusters may read one remote origin, so there each has its own.
    """
    kind, name = "mirror" if as_mirror else "src", spec.config.name
    own = f" {spec.account} {spec.created_ns}" if source.remote else ""
    suffix = xxh64_hexdigest(f"{name} {source.key}{own}".encode())
    metadata = {f"_nats.{kind}.stream": name, f"_nats.{kind}.acc": spec.account}
    return SourceConsumer(f"JS_{kind.upper()}_{suffix}", metadata)


class SourceCursor(Struct, frozen=True, array_like=True, gc=False):
    """How far a source or a mirror has copied from its origin."""

    seq: int
    identity: str  # of the origin; empty if it is not known
    epoch: int
    # The origin's first revision, which orders the streams that have had its name.
    created_revision: int = field(name="born", default=0)
    # The origin's sequence after which copying began, if it is known.
    began_after_seq: int | None = field(name="since", default=None)
    time_ns: int = 0  # of the last message read from a remote origin; 0 if it is not known
    # Which of the source's transforms have the destination `>`, and so remove a prefix. In a
    # source's key, `>` also stands for no destination.
    stripping: tuple[int, ...] = ()

    def same_stream(self, other: "SourceCursor") -> bool:
        """Whether a sequence means the same message in both cursors."""
        return (self.identity, self.epoch) == (other.identity, other.epoch)


class SourceFetch(_Wire, tag="CopyAsk"):
    """Asks the origin for the messages that follow a cursor."""

    key: str  # which of the reader's sources asks
    cursor: SourceCursor | None = field(name="place")  # None until something has been copied
    committed: SourceCursor | None = field(name="stored")  # how much of that has committed
    start_seq: int
    start_ns: int | None
    filters: list[bytes]
    consumer: SourceConsumer = field(name="holder")
    # If there is nothing new, the answer may wait for a while.
    may_wait: bool = field(name="patient")
    max_bytes: int = field(name="room_bytes")


class EndSource(_Wire, tag="CopyEnd"):
    """Tells the origin that the source has left the reader's config, or the reader is deleted."""

    consumer: SourceConsumer = field(name="holder")
    key: str = ""  # of the source; empty if no answer is wanted
    # What the reader has committed, and may not have reported.
    committed: SourceCursor | None = field(name="stored", default=None)
    replaced: bool = False  # an interest origin must wait: a new source has no consumer there yet


class SourceEnded(_Wire, tag="CopyEnded"):
    """Confirms that the origin has no consumer for this source any more."""

    key: str


class SourceBatch(_Wire, tag="Copies"):
    """The messages that answer a `SourceFetch`, and how far the origin has looked."""

    key: str
    requested: SourceCursor | None = field(name="asked")
    start: SourceCursor  # not `requested`, if the origin was recreated or has lost messages
    upto: int  # the batch has every match up to this sequence
    lag: int  # messages after that, matching or not
    batch: StoredBatch
    upto_ns: int = 0  # from a remote: the time of the last message read, matching or not


class SourceRefused(_Wire, tag="CopyRefused"):
    """Refuses a `SourceFetch`. Without an error, the leadership has ended: fetch again."""

    key: str
    error: ErrorBody | None


SourceWire = SourceFetch | EndSource | SourceEnded | SourceBatch | SourceRefused

decode_source_wire: Callable[[bytes], SourceWire] = msgpack.Decoder(SourceWire).decode
_TAGS = tuple(msgpack.encode(kind.__struct_config__.tag) for kind in get_args(SourceWire))


def is_source_wire(data: bytes) -> bool:
    return data.startswith(_TAGS, 1)
