"""What a gateway sends a stream's leader to end a restore."""

from msgspec import Struct, field

from jetray.protocol.api.backup_api import RestoredConsumerState
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.wire.sources import SourceCursor


class RestoreEnd(Struct):
    """The body of `BACKUP.END`: what a restore sets once all the messages are stored."""

    last_seq: int
    consumers: list[tuple[ConsumerConfig, RestoredConsumerState]]
    max_consumers: int = -1  # the stream's own
    cursors: dict[str, SourceCursor] = field(name="places", default={})  # of its sources
