"""The bodies of a backup's and a restore's steps that are not JSON, but MessagePack."""

from msgspec import Struct, field, msgpack

from jetray.protocol.api.backup_api import RestoredConsumerState
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.wire.sources import SourceCursor


class RestoreEnd(Struct):
    """The body of `BACKUP.END`: what a restore sets once all the messages are stored."""

    last_seq: int
    consumers: list[tuple[ConsumerConfig, RestoredConsumerState]]
    max_consumers: int = -1  # the stream's own
    cursors: dict[str, SourceCursor] = field(name="places", default={})  # of its sources


class RecordsPage(Struct, array_like=True):
    """The response to `GROUP.BACKUP.READ`. It is an array, so it is not taken for an error."""

    blocks: bytes  # as the archive has them
    next_seq: int  # where the next page starts, or 0 after the last
    last_seq: int  # of the group's records now, which rises while it takes commits

    def encode(self) -> bytes:
        return msgpack.encode(self)
