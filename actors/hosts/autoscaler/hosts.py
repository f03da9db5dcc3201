"""Keeps each host that is in use set up and in Ray, and decides which may be let go.

- Every host is set up once after each `ray up`. A failure stops nothing that runs there.
- A host with a node on its disk is always in use. It is never let go, and never given up on.
- A host that is away does not count, so Ray starts a spare in its place.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from functools import partial

from jetray.actors.hosts.autoscaler.inventory import Inventory
from jetray.actors.hosts.autoscaler.remote import HostError, Inspection, Remote
from jetray.actors.hosts.head_state import HostReport, HostState
from jetray.actors.hosts.limits import (
    HOST_AWAY_S,
    HOST_GIVE_UP_S,
    HOST_RETRY_S,
    SETUP_RETRY_MAX_S,
)

_log = logging.getLogger(__name__)


class _Host:
    """What is known of one host. While it is `busy`, only its own thread changes that."""

    def __init__(self, host_id: str, address: str, has_node: bool) -> None:
        self.id = host_id
        self.address = address
        self.has_node = has_node
        self.state: HostState = "pending"
        self.problem = ""
        self.busy = False
        self.inspected = False
        self.released = False  # so a Ray that is found on it is ending
        self.is_set_up = False
        self.setup_problem = ""
        self.setup_pause_s = HOST_RETRY_S
        self.next_setup_s = self.next_try_s = self.next_release_s = float("-inf")
        self.out_of_ray_s: float | None = None  # since when


def _in_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


class Hosts:
    """The `HostPolicy` of jetray's autoscaler."""

    def __init__(
        self,
        inventory: Inventory,
        remote: Remote,
        storage_addresses: Callable[[], Collection[str]],
        publish: Callable[[list[HostReport]], None],
        clock: Callable[[], float] = time.monotonic,
        spawn: Callable[[Callable[[], None]], None] = _in_thread,
    ) -> None:
        """`storage_addresses` lists the hosts on which the supervisor has a node now."""
        self._inventory = inventory
        self._remote = remote
        self._storage_addresses = storage_addresses
        self._publish = publish
        self._clock = clock
        self._spawn = spawn
        self._hosts: dict[str, _Host] = {}
        self._published: list[HostReport] | None = None
        self._rejoining = threading.Lock()

    def inspect_spares(self) -> bool:
        """Look for nodes on the hosts that are not in use. Returns whether all have been tried.

        That comes before any scaling, or blank hosts could be started in their place.
        """
        spares = list(map(self._host, self._inventory.spares()))
        for host in spares:
            if not host.inspected and self._is_due(host):
                self._begin(host, self._adopt)
        return not any(host.busy for host in spares)

    def update(self, in_use: Collection[str], in_ray: Collection[str]) -> None:
        now_s, storage = self._clock(), self._storage_addresses()
        self._inventory.remember(in_use)
        self.inspect_spares()
        for host in map(self._host, in_use):
            if host.address in storage:
                self._set_has_node(host, True)
            if host.id in in_ray:
                host.out_of_ray_s = None
            elif host.out_of_ray_s is None:
                host.out_of_ray_s = now_s
            set_up = not host.is_set_up and now_s >= host.next_setup_s
            can_start = host.is_set_up or host.has_node
            start = can_start and (host.id not in in_ray or host.state == "unreachable")
            if (set_up or start) and self._is_due(host):
                self._begin(host, partial(self._bring_up, set_up, host.id in in_ray))
        self._report(in_use)

    def is_away(self, host: str) -> bool:
        known = self._host(host)
        if not known.problem or known.out_of_ray_s is None:
            return False
        if known.has_node:
            return self._clock() - known.out_of_ray_s >= HOST_AWAY_S
        return self._inventory.has_fixed_hosts  # a cloud would start ever more that fail alike

    def why_unwanted(self, host: str) -> str | None:
        known = self._host(host)
        gone = known.out_of_ray_s is not None
        if not self._inventory.is_listed(host) and known.state != "pending":
            if known.state == "unreachable" and gone:
                self._set_has_node(known, False)  # the operator has given up on it
            return "it is no longer in worker_ips"
        since_s = known.out_of_ray_s
        if known.problem and since_s is not None and self._clock() - since_s >= HOST_GIVE_UP_S:
            return "it does not start"
        return None

    def release(self, host: str, reason: str) -> bool:
        known = self._host(host)
        if known.busy or self._clock() < known.next_release_s:
            return False
        known.next_release_s = self._clock() + HOST_RETRY_S
        if known.state != "unreachable":
            if known.address in self._storage_addresses():
                return False
            self._inspect(known)
        if known.has_node:
            return False
        _log.info("letting the host %s go: %s", known.address, reason)
        # It is inspected once more, in case that it was given a node at the last moment.
        self._hosts[host] = spare = _Host(host, known.address, False)
        spare.released, spare.next_try_s = True, self._clock() + HOST_RETRY_S
        return True

    def _host(self, host: str) -> _Host:
        if host not in self._hosts:
            self._hosts[host] = _Host(host, "", self._inventory.has_node(host))
        self._hosts[host].address = self._inventory.address(host)  # a name may resolve anew
        return self._hosts[host]

    def _is_due(self, host: _Host) -> bool:
        return not host.busy and self._clock() >= host.next_try_s

    def _begin(self, host: _Host, action: Callable[[_Host], None]) -> None:
        def work() -> None:
            try:
                action(host)
            except Exception as error:  # a cloud's API, or the head's own disk
                self._set_state(host, "failed", repr(error))
            finally:
                if host.problem or action != self._adopt:
                    host.next_try_s = self._clock() + HOST_RETRY_S
                host.busy = False

        host.busy = True
        self._spawn(work)

    def _adopt(self, host: _Host) -> None:
        found = self._inspect(host)
        if found and (found.has_node or (found.runs_ray and not host.released)):
            self._inventory.take(host.id)

    def _bring_up(self, set_up: bool, in_ray: bool, host: _Host) -> None:
        if (found := self._inspect(host)) is None:
            return
        if set_up:
            self._set_up(host)
        # After a failed setup, a node is still started, on the release that the host had.
        if host.is_set_up or (host.has_node and not in_ray):
            # The Ray of an earlier head is stopped first, and with it a node that still serves.
            with self._rejoining if found.runs_ray and not in_ray else nullcontext():
                try:
                    self._remote.start(host.id)
                except HostError as error:
                    self._fail_setup(host, host.setup_problem or str(error))
        if host.is_set_up:
            host.setup_pause_s = HOST_RETRY_S
        self._set_state(host, "ready" if host.is_set_up else "failed", host.setup_problem)

    def _set_up(self, host: _Host) -> None:
        _log.info("setting up the host %s", host.address)
        try:
            self._remote.set_up(host.id)
        except HostError as error:
            self._fail_setup(host, str(error))
        else:
            host.is_set_up, host.setup_problem = True, ""

    def _fail_setup(self, host: _Host, problem: str) -> None:
        """Plan another setup. A failed start needs one too, since the host may be reinstalled."""
        now_s = self._clock()
        host.is_set_up, host.setup_problem = False, problem
        if host.next_setup_s <= now_s:
            host.next_setup_s = now_s + host.setup_pause_s
            host.setup_pause_s = min(2 * host.setup_pause_s, SETUP_RETRY_MAX_S)

    def _inspect(self, host: _Host) -> Inspection | None:
        try:
            found = self._remote.inspect(host.id)
        except HostError as error:
            self._set_state(host, "unreachable", f"ssh cannot reach it: {error}")
            return None
        if host.state == "unreachable":
            self._set_state(host, "pending", "")
        host.inspected = True
        self._set_has_node(host, found.has_node)
        return found

    def _set_has_node(self, host: _Host, has_node: bool) -> None:
        if host.has_node != has_node:
            self._inventory.set_has_node(host.id, has_node)
            host.has_node = has_node

    def _set_state(self, host: _Host, state: HostState, problem: str) -> None:
        if state != host.state and problem:
            _log.warning("the host %s will be tried again; %s", host.address, problem)
        elif state != host.state and state == "ready":
            _log.info("the host %s is ready", host.address)
        host.state, host.problem = state, problem

    def _report(self, in_use: Collection[str]) -> None:
        # Asked again, since a host that has just been adopted is in neither of the older lists.
        spares = set(self._inventory.spares())
        adopted = [each for each in self._inventory.listed() if each not in spares]
        silent = [each for each in spares if self._host(each).state == "unreachable"]
        hosts = map(self._host, sorted({*in_use, *adopted, *silent}))
        report = [HostReport(host.address, host.state, self._remark(host)) for host in hosts]
        if report != self._published:
            self._publish(report)
            self._published = report

    def _remark(self, host: _Host) -> str:
        if host.has_node and not host.problem and not self._inventory.is_listed(host.id):
            return (
                "it is not in worker_ips, but holds a node; it stays until you run"
                " `jetray node drain` on that node"
            )
        return host.problem
