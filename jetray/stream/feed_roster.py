"""A stream leader's reports to meta of which consumers to place, repeated until meta has them."""

from math import inf

from jetray.protocol.letters import META_GROUP, Address
from jetray.protocol.roster import ConsumerSpec, Roster, Version, Wanted
from jetray.replica.machine import Port
from jetray.stream.contents import Contents
from jetray.stream.feed_limits import ROSTER_RETRY_S
from jetray.stream.feed_registry import Put, Registry


def spec_of(put: Put, contents: Contents, stream_group: str) -> ConsumerSpec:
    return ConsumerSpec(contents.spec.account, contents.config.name, stream_group, put.config.name)


class RosterReports:
    def __init__(self, port: Port, contents: Contents, registry: Registry) -> None:
        self._port = port
        self._contents = contents
        self._registry = registry
        # Meta is taken to be up to date until it says otherwise.
        self._since: Version | None = self._version
        self._changed: dict[str, Version] = {}
        self._send_s = inf if self._version == (0, 0) else -inf

    @property
    def _version(self) -> Version:
        return self._registry.epoch, self._registry.changes

    def changed(self, group: str) -> None:
        self._changed[group] = self._version
        self._send_s = -inf

    def start_over(self) -> None:
        self._since, self._send_s = None, -inf

    def held(self, version: Version) -> None:
        if self._since is not None and version < self._since:
            self.start_over()
        elif self._since is not None or version >= self._version:
            self._since = version
            self._changed = {group: at for group, at in self._changed.items() if at > version}
            if version >= self._version:
                self._send_s = inf

    def flush(self) -> None:
        port, members = self._port, self._registry.members
        if port.now.mono_s >= self._send_s:
            self._send_s = port.now.mono_s + ROSTER_RETRY_S
            groups = list(members if self._since is None else self._changed)
            puts = [members[group].put for group in groups if group in members]
            wanted = [self._wanted(put) for put in puts if not put.host]
            removed = [group for group in groups if group not in members]
            roster = Roster(self._since, self._version, wanted, removed)
            for node in port.nodes_of(META_GROUP):
                port.tell(Address(node, META_GROUP), roster)
        port.wake(self._send_s)

    def _wanted(self, put: Put) -> Wanted:
        spec = spec_of(put, self._contents, self._port.address.box)
        volatile = put.config.mem_storage or self._contents.config.storage == "memory"
        return Wanted(put.group, spec, put.config.num_replicas, volatile)
