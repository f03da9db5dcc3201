"""Tells state machines when envelopes to or from a watched mailbox may have been lost.

A mailbox that moves to another actor is reported as down, and then as up.
"""

from collections.abc import Callable

from jetray.wire.envelope import Address, Transport


class LinkWatches:
    """Maps link and directory changes to the Raft groups that watch the affected addresses."""

    def __init__(self, transport: Transport, changed: Callable[[str, Address, bool], None]) -> None:
        self._transport = transport
        self._on_changed = changed
        self._watchers: dict[Address, dict[str, None]] = {}
        self._actors: dict[Address, Address | None] = {}
        self._gateway_watchers: dict[str, None] = {}
        self._gateways = list(transport.gateways())

    def add(self, group: str, address: Address) -> None:
        if address not in self._watchers:
            self._watchers[address] = {}
            self._actors[address] = self._transport.locate(address)
        self._watchers[address][group] = None

    def remove(self, group: str, address: Address) -> None:
        watchers = self._watchers[address]
        del watchers[group]
        if not watchers:
            del self._watchers[address], self._actors[address]

    def add_for_gateways(self, group: str) -> None:
        self._gateway_watchers[group] = None

    def remove_for_gateways(self, group: str) -> None:
        self._gateway_watchers.pop(group, None)

    def on_link_changed(self, actor: Address, up: bool) -> None:
        if actor in self._gateways:
            self._notify_of_gateway(actor, up)
        for address in [each for each, owner in self._actors.items() if owner == actor]:
            self._notify(address, up)

    def on_directory_changed(self) -> None:
        known, self._gateways = self._gateways, list(self._transport.gateways())
        for gateway in dict.fromkeys(known + self._gateways):
            if (gateway in known) != (gateway in self._gateways):
                self._notify_of_gateway(gateway, gateway in self._gateways)
        for address, before in list(self._actors.items()):
            actor = self._transport.locate(address)
            if actor != before and address in self._actors:
                self._actors[address] = actor
                if before is not None:
                    self._notify(address, False)
                if actor is not None:
                    self._notify(address, True)

    def _notify_of_gateway(self, gateway: Address, up: bool) -> None:
        for group in list(self._gateway_watchers):
            if group not in self._watchers.get(gateway, ()):
                self._on_changed(group, gateway, up)

    def _notify(self, address: Address, up: bool) -> None:
        for group in list(self._watchers.get(address, ())):
            self._on_changed(group, address, up)
