"""Ordered consumers, which live inside a stream's actor and end with it.

Only the leader that creates one starts it. A replica that finds itself named as the host of one
that it does not run has restarted, and has it deleted; so does a leader whose host has gone silent.
"""

from collections.abc import Callable
from math import inf

from msgspec import msgpack

from jetray.protocol.letters import Address
from jetray.replica.assignment import Assignment
from jetray.replica.machine import Port
from jetray.stream.contents import Contents
from jetray.stream.feed_limits import GUEST_CHECK_S
from jetray.stream.feed_registry import Put
from jetray.stream.feed_roster import spec_of


class Guests:
    def __init__(self, port: Port, contents: Contents, retire: Callable[[Address], None]) -> None:
        self._port = port
        self._contents = contents
        self._retire = retire
        self._running: set[str] = set()
        self._others: dict[str, Put] = {}
        self._check_s = inf

    def put(self, put: Put, start: bool) -> None:
        port = self._port
        if start:
            self._running.add(put.group)
            spec = msgpack.encode(spec_of(put, self._contents, port.address.box))
            peers = {put.host: 1}
            port.spawn(Assignment(put.group, "consumer", 1, peers, peers, spec, True, True))
        elif put.group not in self._running:
            self._others[put.group] = put
            self.look_soon()

    def drop(self, group: str) -> None:
        self._others.pop(group, None)
        self._running.discard(group)
        self._port.despawn(group)

    def look_soon(self) -> None:
        if self._others:
            self._check_s = min(self._check_s, self._port.now.mono_s + GUEST_CHECK_S)
            self._port.wake(self._check_s)

    def tick(self) -> None:
        port = self._port
        if port.now.mono_s >= self._check_s:
            self._check_s = inf
            silent_s = {port.address.node: inf}
            if port.leading:
                view = port.view()
                led_s = (port.now.wall_ns - view.leader_since_ns) / 1e9
                silent_s |= {
                    peer.node: min(peer.silent_s, led_s) if peer.offline else 0.0
                    for peer in view.others
                }
            ours = [put for put in self._others.values() if port.leading or put.host in silent_s]
            for put in ours:
                if silent_s.get(put.host, inf) > put.config.inactive_threshold / 1e9:
                    self._retire(Address(put.host, put.group))
            if ours:
                self.look_soon()
        port.wake(self._check_s)
