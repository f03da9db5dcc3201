"""A node actor's part of `jetray doctor`: it reports on its own host, and asks the other nodes."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from time import monotonic, time_ns

from msgspec.structs import replace

from jetray.actors.control import StatusRequest
from jetray.actors.host_report import ClockOffset, HostReport, HostReports
from jetray.actors.limits import HOST_REPORT_TIMEOUT_S
from jetray.actors.resources.host_probe import HostProbe
from jetray.actors.rpc import RpcClient
from jetray.actors.spec import NodeSpec
from jetray.wire.envelope import Address

_log = logging.getLogger(__name__)

ACTION = "DOCTOR"  # of a client's request for every node's report


class HostReporter:
    """Answers requests for host reports. A failure to measure never ends the node actor."""

    def __init__(
        self, node: str, spec: NodeSpec, rpc: RpcClient, peers: Mapping[str, Address]
    ) -> None:
        """`peers` has the other nodes' actors by node id, and is kept up to date by its owner."""
        self._node, self._rpc, self._peers = node, rpc, peers
        self._probe = HostProbe(Path(spec.data_dir), spec.config)

    async def report(self, cluster: bool) -> HostReports:
        """Report on this node's host, or on every node's. A node that gives none is left out."""
        peers = dict(self._peers) if cluster else {}
        reports = await asyncio.gather(self._measure(), *map(self._ask, peers, peers.values()))
        by_node = zip([self._node, *peers], reports, strict=True)
        return HostReports({node: report for node, report in by_node if report})

    async def _measure(self) -> HostReport | None:
        asked_ns = time_ns()
        try:
            async with asyncio.timeout(HOST_REPORT_TIMEOUT_S):
                report = await self._probe.measure()
        except Exception:
            _log.exception("cannot measure this host for `jetray doctor`")
            return None
        return replace(report, asked_ns=asked_ns, answered_ns=time_ns())

    async def _ask(self, node: str, actor: Address) -> HostReport | None:
        """Get another node's report, and work out its clock's offset as NTP does."""
        request = partial(StatusRequest, host=True)
        sent_ns, sent_s = time_ns(), monotonic()
        answer = await self._rpc.request(actor, request, HostReports, HOST_REPORT_TIMEOUT_S)
        waited_s = monotonic() - sent_s
        if answer is None or (report := answer.nodes.get(node)) is None:
            return None
        one_way_s = (waited_s - (report.answered_ns - report.asked_ns) / 1e9) / 2
        offset_s = (report.asked_ns - sent_ns) / 1e9 - one_way_s
        return replace(report, clock=ClockOffset(offset_s, abs(one_way_s)))
