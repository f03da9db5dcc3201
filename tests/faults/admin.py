"""An operator's requests, each on a new connection, since any host may be unreachable."""

import asyncio
import json
from base64 import b64decode
from contextlib import suppress
from itertools import cycle

import nats

from tests.faults.history import ACK_WAIT_S
from tests.support.waiting import eventually

REPLY_S = 5
POLL_S = 0.25
TOTALS_WINDOW_S = 1

_COMMON = {"num_replicas": 3, "duplicate_window": 86400 * 10**9, "allow_direct": True}
STREAMS = {
    "LOG": {"subjects": ["log.*"], "allow_atomic": True},
    "COPY": {"sources": [{"name": "LOG"}]},
    "JOBS": {"subjects": ["jobs"], "retention": "workqueue"},
    "ORDERS": {"subjects": ["orders.*"]},
    "KV_STATE": {"subjects": ["$KV.STATE.>"], "max_msgs_per_subject": 1, "discard": "new"},
    "TOTALS": {"subjects": ["totals.*"], "duplicate_window": int(TOTALS_WINDOW_S * 1e9)},
    "PAYMENTS": {"subjects": ["payments.*"]},
}
_JETRAY_ONLY = {"ORDERS", "TOTALS", "PAYMENTS"}
CONSUMERS = {
    "JOBS": {"durable_name": "WORK"},
    "ORDERS": {"durable_name": "GROUP", "metadata": {"jetray.group.key": "subject"}},
    "PAYMENTS": {
        "durable_name": "LEDGER",
        "metadata": {"jetray.group.key": "tokens:2", "jetray.group.state": "true"},
    },
}


class Failed(Exception):
    """A request was refused, or not answered."""


async def _ignore(_):
    pass


class Admin:
    """Creates, inspects and scales the trial's streams through the JetStream API."""

    def __init__(self, system):
        self._system = system
        self._hosts = cycle(system.nodes)
        self.is_jetray = "jetray" in system.capabilities
        self.streams = [name for name in STREAMS if self.is_jetray or name not in _JETRAY_ONLY]
        self.replicas = dict.fromkeys(self.streams, _COMMON["num_replicas"])

    async def request(self, subject, body=None, host=None):
        host = host or next(self._hosts)
        while not host.on and any(each.on for each in self._system.nodes):
            host = next(self._hosts)
        client = nats.NATS()
        try:
            async with asyncio.timeout(1):
                url = self._system.url(host)
                await client.connect(url, allow_reconnect=False, error_cb=_ignore)
            data = json.dumps(body).encode() if body else b""
            answer = json.loads((await client.request(subject, data, REPLY_S)).data)
        except (OSError, nats.errors.Error) as error:
            raise Failed(f"{subject} at {host}: {error!r}") from None
        finally:
            with suppress(Exception):
                await asyncio.wait_for(client.close(), 1)
        if "error" in answer:
            raise Failed(f"{subject}: {answer['error']}")
        return answer

    async def api(self, action, body=None):
        return await self.request(f"$JS.API.{action}", body)

    async def until(self, attempt, timeout_s):
        """Repeat `attempt` until it gives a true value, or raise `Failed` with its last failure."""
        failure = "no success"

        async def once():
            nonlocal failure
            try:
                return await attempt()
            except Failed as error:
                failure = str(error)

        try:
            return await eventually(once, timeout_s, POLL_S)
        except AssertionError:
            raise Failed(f"after {timeout_s} s, {failure}") from None

    def _config(self, name):
        # nats-server lets a follower answer a direct get, which it does not claim is linearizable.
        own = {"name": name, "num_replicas": self.replicas[name], "allow_direct": self.is_jetray}
        return _COMMON | STREAMS[name] | own

    async def create(self, name):
        await self.api(f"STREAM.CREATE.{name}", self._config(name))
        if consumer := CONSUMERS.get(name):
            config = consumer | {"ack_policy": "explicit", "ack_wait": int(ACK_WAIT_S * 1e9)}
            action = f"CONSUMER.CREATE.{name}.{consumer['durable_name']}"
            await self.api(action, {"stream_name": name, "config": config})
        return True

    async def scale(self, name, replicas):
        self.replicas[name] = replicas
        return await self.api(f"STREAM.UPDATE.{name}", self._config(name))

    async def info(self, stream, consumer=None):
        return await self.api(
            f"CONSUMER.INFO.{stream}.{consumer}" if consumer else f"STREAM.INFO.{stream}"
        )

    async def values(self):
        """The ledger's values, by key. They fit one page."""
        page = await self.request("$JETRAY.GROUP.STATE.LIST.PAYMENTS.LEDGER")
        return {each["key"]: b64decode(each["value"]).decode() for each in page["values"]}

    async def peers(self, stream, consumer=None):
        """The hosts that hold a replica of the stream or consumer, the leader first."""
        cluster = (await self.info(stream, consumer))["cluster"]
        if not cluster.get("leader"):
            raise Failed(f"{stream} has no leader")
        names = [cluster["leader"], *(peer["name"] for peer in cluster.get("replicas", []))]
        hosts = {host.name: host for host in self._system.nodes}
        return [hosts[name] for name in dict.fromkeys(names) if name in hosts]

    async def lead_from(self, host, stream, consumer=None):
        """Return True if `host` is the leader. Otherwise ask for it to lead, and raise `Failed`."""
        if (await self.peers(stream, consumer))[0] is host:
            return True
        target = f"CONSUMER.LEADER.STEPDOWN.{stream}.{consumer}"
        action = target if consumer else f"STREAM.LEADER.STEPDOWN.{stream}"
        await self.api(action, {"placement": {"preferred": host.name}})
        raise Failed(f"{host} does not lead {consumer or stream}")

    async def check_nodes_ready(self):
        if not self.is_jetray:
            return await self.api("STREAM.NAMES")
        status = await self.request("$JETRAY.STATUS")
        ready = {n["name"] for n in status["nodes"] if n["ready"] and n["state"] == "active"}
        if missing := {host.name for host in self._system.nodes} - ready:
            raise Failed(f"{', '.join(sorted(missing))} not ready")
        return status

    async def check_fully_replicated(self):
        """Raise `Failed` unless every Raft group has all its replicas, and so can lose one."""
        status = await self.check_nodes_ready()
        if self.is_jetray:
            consumers = [each for stream in status["streams"] for each in stream["consumers"]]
            for group in [status["meta"], *status["streams"], *consumers]:
                peers = group["replicas"]
                healthy = [p for p in peers if p["whole"] and p["running"] and not p["problem"]]
                enough = len(healthy) == len(peers) >= max(group["wanted"], 3)
                if not (group["leader"] and group["settled"] and enough):
                    raise Failed(f"not fully replicated: {group | {'consumers': '…'}}")
            return True
        for name in self.streams:
            for consumer in {None, CONSUMERS.get(name, {}).get("durable_name")}:
                cluster = (await self.info(name, consumer))["cluster"]
                current = [peer["current"] for peer in cluster.get("replicas", [])]
                if current != [True] * (self.replicas[name] - 1):
                    raise Failed(f"{consumer or name} is not fully replicated: {cluster}")
        return True
