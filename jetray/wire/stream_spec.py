"""A stream's spec: its config and identity, as meta hands them to its replicas.

Specs are stored, so the encoded field names never change, and a new field needs a default.
"""

from collections.abc import Callable

from msgspec import Struct, field, msgpack

from jetray.protocol.api.stream_api import Predecessor, StreamConfig


class StreamSpec(Struct, frozen=True):
    """What meta assigns to a stream's replicas, as `Assignment.spec`."""

    account: str = field(name="account")
    config: StreamConfig = field(name="config")
    created_ns: int = field(name="created_ns")
    # Being restored, and not yet shown to anyone.
    staged: bool = field(name="staged", default=False)
    # If it was restored: the backup's fingerprint, and the streams that it continues, oldest first.
    restored_from: str = field(name="restored_from", default="")
    predecessors: tuple[Predecessor, ...] = field(name="predecessors", default=())


encode_spec: Callable[[StreamSpec], bytes] = msgpack.Encoder().encode


decode_spec: Callable[[bytes], StreamSpec] = msgpack.Decoder(StreamSpec).decode
