"""Reports to meta which of a stream's consumers it must place.

A report is repeated until meta acknowledges its version.
"""

from math import inf

from jetray.stream.context import StreamContext
from jetray.stream.limits import PLACEMENT_RETRY_S
from jetray.stream.state.entries import PutConsumer
from jetray.wire.envelope import META_GROUP, Address
from jetray.wire.placement import ConsumerSpec, DesiredConsumer, PlacementUpdate, PlacementVersion


def consumer_spec(stream: StreamContext, put: PutConsumer) -> ConsumerSpec:
    contents, stream_group = stream.contents, stream.replica.address.mailbox
    names = contents.spec.account, contents.config.name, stream_group, put.config.name
    return ConsumerSpec(*names, put.config.has_state)


class PlacementReporter:
    """Sends meta the consumers that changed since the version that meta holds, or else all."""

    def __init__(self, stream: StreamContext) -> None:
        self._stream, self._replica, self._registry = stream, stream.replica, stream.registry
        # Meta is taken to be up to date until it says otherwise.
        self._since: PlacementVersion | None = self._version
        self._changed: dict[str, PlacementVersion] = {}
        self._send_s = inf if self._version == (0, 0) else -inf

    @property
    def _version(self) -> PlacementVersion:
        return self._registry.epoch, self._registry.changes

    def on_changed(self, raft_group: str) -> None:
        self._changed[raft_group] = self._version
        self._send_s = -inf

    def resend_all(self) -> None:
        self._since, self._send_s = None, -inf

    def on_acknowledged(self, version: PlacementVersion) -> None:
        """Record the version that meta holds, and start over if meta has gone back."""
        if self._since is not None and version < self._since:
            self.resend_all()
        elif self._since is not None or version >= self._version:
            self._since = version
            self._changed = {each: at for each, at in self._changed.items() if at > version}
            if version >= self._version:
                self._send_s = inf

    def flush(self) -> None:
        replica, consumers = self._replica, self._registry.consumers
        if replica.now.mono_s >= self._send_s:
            self._send_s = replica.now.mono_s + PLACEMENT_RETRY_S
            raft_groups = list(consumers if self._since is None else self._changed)
            puts = [consumers[each].put for each in raft_groups if each in consumers]
            desired = [self._desired(put) for put in puts if not put.host]
            removed = [each for each in raft_groups if each not in consumers]
            update = PlacementUpdate(self._since, self._version, desired, removed)
            for node in replica.nodes_of(META_GROUP):
                replica.send_to_machine(Address(node, META_GROUP), update)
        replica.schedule_tick(self._send_s)

    def _desired(self, put: PutConsumer) -> DesiredConsumer:
        spec = consumer_spec(self._stream, put)
        volatile = put.config.mem_storage or self._stream.contents.config.storage == "memory"
        return DesiredConsumer(put.raft_group, spec, put.config.num_replicas, volatile)
