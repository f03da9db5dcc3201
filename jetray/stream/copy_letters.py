"""What a stream that sources or mirrors another says to it, and hears back.

The copier asks for what follows a place that it keeps in its own log, so the origin remembers
nothing, and any letter may be lost or repeated. Questions go through a gateway, which knows the
origin's leader; answers come directly.
"""

from collections.abc import Callable
from typing import get_args

from msgspec import Struct, msgpack
from xxhash import xxh64_hexdigest

from jetray.protocol.errors import ErrorBody
from jetray.protocol.stream_api import StreamSpec
from jetray.protocol.stream_sources import StreamSource
from jetray.store.messages import Batch
from jetray.stream.entries import Place


class _Letter(Struct, array_like=True, gc=False):
    pass


class Holder(Struct, frozen=True):
    """The consumer by which a WorkQueue or interest stream keeps messages for a copier."""

    name: str
    metadata: dict[str, str]


def holder_for(spec: StreamSpec, source: StreamSource, as_mirror: bool) -> Holder:
    """Streams of one name in several clusters may read one remote, so there each has its own."""
    kind, name = "mirror" if as_mirror else "src", spec.config.name
    own = f" {spec.account} {spec.created_ns}" if source.remote else ""
    suffix = xxh64_hexdigest(f"{name} {source.key}{own}".encode())
    metadata = {f"_nats.{kind}.stream": name, f"_nats.{kind}.acc": spec.account}
    return Holder(f"JS_{kind.upper()}_{suffix}", metadata)


class CopyAsk(_Letter, tag="CopyAsk"):
    key: str  # which of the copier's sources asks
    place: Place | None  # None until something has been copied
    stored: Place | None  # how much of that has committed
    start_seq: int
    start_ns: int | None
    filters: list[bytes]
    holder: Holder
    patient: bool  # if there is nothing new, the answer may wait for a while
    room_bytes: int


class CopyEnd(_Letter, tag="CopyEnd"):
    """The source has been taken out of the copier's config, or the copier has been deleted."""

    holder: Holder
    key: str = ""  # of the source; empty if no answer is wanted
    stored: Place | None = None  # what the copier has committed, and may not have reported
    replaced: bool = False  # an interest origin must wait: a new source has no consumer there yet


class CopyEnded(_Letter, tag="CopyEnded"):
    """The origin has no consumer for this source any more."""

    key: str


class Copies(_Letter, tag="Copies"):
    key: str
    asked: Place | None
    start: Place  # not the place asked for if the origin has been recreated, or has lost messages
    upto: int  # the batch has every match up to this sequence
    lag: int  # messages after that, matching or not
    batch: Batch
    upto_ns: int = 0  # from a remote: the time of the last message read, matching or not


class CopyRefused(_Letter, tag="CopyRefused"):
    """Without an error, the leadership has ended: ask again."""

    key: str
    error: ErrorBody | None


CopyLetter = CopyAsk | CopyEnd | CopyEnded | Copies | CopyRefused

decode_copy_letter: Callable[[bytes], CopyLetter] = msgpack.Decoder(CopyLetter).decode
_TAGS = tuple(msgpack.encode(kind.__struct_config__.tag) for kind in get_args(CopyLetter))


def is_copy_letter(data: bytes) -> bool:
    return data.startswith(_TAGS, 1)
