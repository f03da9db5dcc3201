"""The parts of a stream's replica that exist whether or not it leads, as one object.

None of its attributes is ever replaced. Each part is changed only through its own methods.
"""

from collections.abc import Mapping
from typing import Final

from jetray.replica.advisories import send_advisory
from jetray.replica.machine import ReplicaContext
from jetray.stream.jobs import BackgroundReads
from jetray.stream.limits import Limits
from jetray.stream.state.expiry import Expiry
from jetray.stream.state.state import StreamState
from jetray.wire.consumer_feed import LogPosition
from jetray.wire.envelope import Address
from jetray.wire.gateway import Replies
from jetray.wire.stream_spec import StreamSpec


class StreamContext:
    """Gives each part of a stream the driver's services, the limits and the replicated state."""

    def __init__(self, replica: ReplicaContext, spec: StreamSpec, limits: Limits) -> None:
        self.replica: Final = replica
        self.limits: Final = limits
        self.state: Final = StreamState(replica.messages, spec, limits, lambda: self.expiry.seqs())
        self.contents: Final = self.state.contents
        self.registry: Final = self.state.registry
        self.expiry: Final[Expiry] = Expiry(replica, self.state)
        self.reads: Final = BackgroundReads(replica, limits)

    @property
    def position(self) -> LogPosition:
        """How far this replica has applied its log."""
        return self.registry.epoch, self.replica.applied_index

    def answer_publishes(
        self, gateway: Address, to: list[bytes], body: bytes, headers: list[bytes] | None = None
    ) -> None:
        """Send `body` now to each non-empty reply subject, unless the stream is `no_ack`."""
        if not self.contents.config.no_ack and (to := list(filter(None, to))):
            replies = Replies(self.contents.spec.account, to, [body] * len(to), headers)
            self.replica.send_to_gateway(gateway, replies)

    def send_advisory(self, subject: str, kind: str, fields: Mapping[str, object]) -> None:
        """Publish `$JS.EVENT.ADVISORY.<subject>`, with the stream's name among its fields."""
        account, named = self.contents.spec.account, {"stream": self.contents.config.name, **fields}
        send_advisory(self.replica, account, subject, kind, named)
