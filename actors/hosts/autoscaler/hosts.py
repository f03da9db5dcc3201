"""Keeps each host that is in use set up and in Ray, and decides which may be let go.

- Every host is set up once after each `ray up`. A failure stops nothing that runs there.
- A host with a node on its disk is always in use. It is never let go, and never given up on.
- A host that is away does not count, so Ray starts a spare in its place.
- Under a new head, hosts leave the earlier one only while every storage host that has left is back.
- Under a new head, blank hosts wait while the cluster may be on others, or they would found a
  second one.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Protocol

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


class Head(Protocol):
    """What `Hosts` needs of the head that it runs on."""

    min_nodes: int

    def knows_cluster(self) -> bool:
        """Whether the supervisor has founded the cluster, or has found it on a host."""

    def storage_addresses(self) -> Collection[str]:
        """Return the hosts on which the supervisor has a node now."""

    def publish(self, report: list[HostReport]) -> None:
        """Tell `jetray wait` how far the hosts are."""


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
        self.runs_ray = False  # when it was last inspected or started
        self.was_terminated = False  # so any Ray that still runs there is about to end
        self.is_set_up = False
        self.setup_problem = ""
        self.setup_pause_s = HOST_RETRY_S
        self.next_setup_s = self.next_try_s = self.next_termination_s = float("-inf")
        self.out_of_ray_s: float | None = None  # since when

    @property
    def is_failing(self) -> bool:
        return self.state in ("failed", "unreachable")


def _in_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


class Hosts:
    """The `HostPolicy` of jetray's autoscaler."""

    def __init__(
        self,
        inventory: Inventory,
        remote: Remote,
        head: Head,
        clock: Callable[[], float] = time.monotonic,
        spawn: Callable[[Callable[[], None]], None] = _in_thread,
    ) -> None:
        self._inventory = inventory
        self._remote = remote
        self._head = head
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
        now_s, storage = self._clock(), self._head.storage_addresses()
        self._inventory.on_round(in_use)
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
            start = can_start and (
                host.id not in in_ray or host.state in ("unreachable", "waiting")
            )
            if (set_up or start) and self._is_due(host):
                self._begin(host, partial(self._bring_up, set_up, host.id in in_ray))
        self._report(in_use)

    def is_left_out(self, host: str) -> bool:
        known = self._host(host)
        if not known.is_failing or known.out_of_ray_s is None:
            return False
        if known.has_node:
            return self._clock() - known.out_of_ray_s >= HOST_AWAY_S
        return self._inventory.has_fixed_hosts  # a cloud would start ever more that fail alike

    def reason_to_terminate(self, host: str) -> str | None:
        known = self._host(host)
        gone = known.out_of_ray_s is not None
        if not self._inventory.is_listed(host) and known.state != "pending":
            if known.state == "unreachable" and gone:
                self._set_has_node(known, False)  # the operator has given up on it
            return "it is no longer in worker_ips"
        since_s = known.out_of_ray_s
        if known.is_failing and since_s is not None and self._clock() - since_s >= HOST_GIVE_UP_S:
            return "it does not start"
        return None

    def allow_termination(self, host: str, reason: str) -> bool:
        known = self._host(host)
        if known.busy or self._clock() < known.next_termination_s:
            return False
        known.next_termination_s = self._clock() + HOST_RETRY_S
        if known.state != "unreachable":
            if known.address in self._head.storage_addresses():
                return False
            self._inspect(known)
        if known.has_node:
            return False
        _log.info("letting the host %s go: %s", known.address, reason)
        # It is inspected once more, in case that it was given a node at the last moment.
        self._hosts[host] = spare = _Host(host, known.address, False)
        spare.was_terminated, spare.next_try_s = True, self._clock() + HOST_RETRY_S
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
        if found and (found.has_node or (found.runs_ray and not host.was_terminated)):
            self._inventory.take(host.id)

    def _bring_up(self, set_up: bool, in_ray: bool, host: _Host) -> None:
        if self._inspect(host) is None:
            return
        if set_up:
            self._set_up(host)
        obstacle = None
        # After a failed setup, a node is still started, on the version that the host had.
        if host.is_set_up or (host.has_node and not in_ray):
            obstacle = self._start_in_turn(host, in_ray)
        if not host.is_set_up:
            self._set_state(host, "failed", host.setup_problem)
        elif obstacle:
            self._set_state(host, "waiting", obstacle)
        else:
            host.setup_pause_s = HOST_RETRY_S
            self._set_state(host, "ready", "")

    def _start_in_turn(self, host: _Host, in_ray: bool) -> str | None:
        """Start a host, or return what it has to wait for."""
        if not host.has_node and (obstacle := self._why_cluster_may_exist()):
            return obstacle
        if in_ray or not (host.has_node and host.runs_ray):
            self._start(host)
            return None
        with self._rejoining:  # its start stops the Ray of an earlier head, and a node that serves
            for other in list(self._hosts.values()):
                if other.has_node and not other.runs_ray and other.state != "unreachable":
                    return f"its node keeps serving outside Ray until {other.address} has started"
            self._start(host)
        return None

    def _start(self, host: _Host) -> None:
        try:
            self._remote.start(host.id)
        except HostError as error:
            self._fail_setup(host, host.setup_problem or str(error))
            self._inspect(host)  # it may have stopped its Ray before it failed
        else:
            host.runs_ray = True

    def _why_cluster_may_exist(self) -> str | None:
        if self._head.knows_cluster():
            return None
        hosts = list(self._hosts.values())
        if self._inventory.has_stopped_nodes or any(host.has_node for host in hosts):
            return "it is not started until a host that holds a node has joined this head"
        silent = [host.address for host in hosts if not host.inspected]
        if self._inventory.has_fixed_hosts and len(silent) >= self._head.min_nodes:
            return (
                f"it is not started, since a cluster may exist on {', '.join(silent)}. Bring one"
                " of those back, or take them out of worker_ips to found a new cluster"
            )
        return None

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
        host.inspected, host.runs_ray = True, found.runs_ray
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
        report = [HostReport(host.address, host.state, self._warning(host)) for host in hosts]
        if report != self._published:
            self._head.publish(report)
            self._published = report

    def _warning(self, host: _Host) -> str:
        if host.has_node and not host.problem and not self._inventory.is_listed(host.id):
            return (
                "it is not in worker_ips, but holds a node; it stays until you run"
                " `jetray node drain` on that node"
            )
        return host.problem
