"""When the watchdog renews and when it kills, on a clock that the test advances."""

import asyncio
import os
from types import SimpleNamespace

import pytest
from msgspec import json

from jetray.protocol.api.group_api import MIN_SUPERVISED_LEASE_S
from jetray.workers import Settings, group_client, watchdog
from jetray.workers.watchdog import LeaseReport, Watchdog
from tests.workers.rig import Rig

LEASE_S = 10.0
STEP_S = 0.25  # of the clock, for each turn of the watchdog


class Server:
    """Confirms renewals until `reachable_s`."""

    def __init__(self, reachable_s):
        self.now_s = 0.0
        self.renewed_s = 0.0
        self._reachable_s = reachable_s

    async def renew(self, reply, renewal, within_s):
        if self.now_s > self._reachable_s:
            raise TimeoutError
        assert self.now_s < self.renewed_s + LEASE_S / 2
        self.renewed_s = self.now_s
        return self.now_s

    def advance(self):
        self.now_s += STEP_S
        return self.now_s < 100


async def watch(monkeypatch, server, deadline_s):
    """Why a worker is killed whose handler starts at 0 and never ends."""
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: server.now_s))
    monkeypatch.setattr(Watchdog, "_await_reports", lambda self: asyncio.sleep(0))
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", buffering=0) as reports:
        reports.write(json.encode(LeaseReport("1", "reply", 1, 0.0, deadline_s)) + b"\n")
        return await Watchdog(server, reading, LEASE_S, LEASE_S / 4).run(server.advance)


async def test_a_lease_is_kept_until_its_handler_has_timed_out(monkeypatch):
    server = Server(reachable_s=100)
    assert "has timed out" in await watch(monkeypatch, server, deadline_s=60)
    assert server.now_s == 60 + STEP_S < server.renewed_s + LEASE_S / 2


async def test_a_worker_that_is_cut_off_is_killed_just_before_its_lease_ends(monkeypatch):
    server = Server(reachable_s=30)
    assert "has not renewed" in await watch(monkeypatch, server, deadline_s=60)
    assert server.renewed_s > 25
    assert 0.8 * LEASE_S < server.now_s - server.renewed_s < LEASE_S


@pytest.mark.parametrize(("ack_wait", "lease_s"), [(1, MIN_SUPERVISED_LEASE_S), (30, 30)])
async def test_a_worker_counts_on_the_lease_that_its_group_gives(jetray_server, ack_wait, lease_s):
    await Rig.create(jetray_server, ack_wait=ack_wait)
    settings = Settings(stream="S", group="G", servers=jetray_server.urls)
    async with group_client.connect(settings, "w") as connected:
        assert (await connected.config()).lease_s == lease_s
