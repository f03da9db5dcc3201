"""The consumers that stand for sources and mirrors on a WorkQueue or interest origin (ADR-60).

No client pulls from one. It keeps its messages alive like any consumer, and the stream's leader
acks them on its behalf.
"""

from msgspec.structs import replace

from jetray.protocol.api.backup_api import FROM_NATS_SERVER
from jetray.protocol.api.consumer_api import ConsumerConfig, CreateRequest
from jetray.stream.consumers.proposer import RegistryProposer
from jetray.stream.consumers.requests import RegistryRequests
from jetray.stream.context import StreamContext
from jetray.stream.state.entries import AdvanceConsumer, RemoveAckedMessages
from jetray.wire.bitmaps import between, pack
from jetray.wire.gateway import Quota

_ABOVE_ANY_EPOCH = 1 << 62  # so that the idle consumer's own reports never count
_COPY_NAMES = ("_nats.src.stream", "_nats.mirror.stream")


class SourceConsumers:
    """Creates, advances and deletes the consumer of each stream that reads from this one."""

    def __init__(
        self, stream: StreamContext, proposer: RegistryProposer, requests: RegistryRequests
    ) -> None:
        self._stream, self._proposer, self._requests = stream, proposer, requests
        self._acked: dict[str, tuple[str, int]] = {}  # by name: its Raft group, and up to where

    def exists(self, name: str) -> bool:
        """Whether the consumer will exist once all that is proposed has applied."""
        return name in self._proposer.proposed

    def ensure(self, name: str, config: ConsumerConfig) -> bool:
        """Create the consumer if it is absent. True once that has applied."""
        if not self.exists(name):
            self._requests.put_consumer(CreateRequest(config=replace(config, name=name)), Quota())
            self._drop_restored(name)
        put = self._proposer.proposed[name]
        if put.config.inactive_threshold:
            # It came from the stream's `consumer_limits`, and this consumer is never active.
            lasting = replace(put.config, inactive_threshold=0)
            self._proposer.propose_put(replace(put, config=lasting))
        return put.raft_group in self._stream.registry.consumers

    def ack_upto(self, name: str, upto: int) -> None:
        """Ack every message that the consumer matches, up to this sequence."""
        put, contents = self._proposer.proposed[name], self._stream.contents
        raft_group, done = self._acked.get(name, ("", 0))
        done = done if raft_group == put.raft_group else 0
        if upto <= done:
            return
        self._acked[name] = put.raft_group, upto
        if contents.config.retention == "interest":
            version = _ABOVE_ANY_EPOCH + self._stream.replica.epoch, upto
            advance = AdvanceConsumer(put.raft_group, version, upto, b"", contents.slice_size)
            self._proposer.propose(advance)
            return
        span = between(contents.live, done, upto)
        for part in contents.slices(contents.select(put.config.filters, span)):
            self._proposer.propose(RemoveAckedMessages(pack(part)))

    def delete(self, name: str) -> None:
        self._acked.pop(name, None)
        self._proposer.propose_drop(name)

    def _drop_restored(self, name: str) -> None:
        """Delete the consumer from nats-server's backup that stood for the same copy."""
        own = self._proposer.proposed[name].config
        for other in [put.config for put in self._proposer.proposed.values()]:
            if (
                FROM_NATS_SERVER in other.metadata
                and set(other.filters) - {b">"} == set(own.filters)
                and all(other.metadata.get(key) == own.metadata.get(key) for key in _COPY_NAMES)
            ):
                self._proposer.propose_drop(other.name)
