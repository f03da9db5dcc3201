"""Prometheus metrics.

Each node exports itself and the assets that it leads, so sums over nodes count nothing twice. All
values are read from state that is kept anyway, so metrics cost a message nothing.
"""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate

import psutil
from prometheus_client import generate_latest
from prometheus_client.metrics_core import Metric

from jetray.consumer.api.group_calls import GroupCalls
from jetray.consumer.api.state_calls import StateCalls
from jetray.gateway.monitor.overview import cluster_status
from jetray.gateway.monitor.server_stats import ServerStats
from jetray.protocol.api import group_api
from jetray.wire.api_call import Fields
from jetray.wire.envelope import META_GROUP
from jetray.wire.histogram import BOUNDS_S

Labels = dict[str, str]

# A metric's name, with the path to its value and its help. Those that end in `_total` are counters.
_GATEWAY = {
    "connections": ("connections", "Open client connections"),
    "paused_connections": ("paused_connections", "Connections held back by a slow leader"),
    "subscriptions": ("subscriptions", "Subscriptions of those connections"),
    "slow_consumers_total": ("slow_consumers", "Clients cut off for reading too slowly"),
    "received_messages_total": ("in_msgs", "Messages from clients"),
    "received_bytes_total": ("in_bytes", "Header and payload bytes from clients"),
    "sent_messages_total": ("out_msgs", "Messages to clients"),
    "sent_bytes_total": ("out_bytes", "Header and payload bytes to clients"),
}
_STREAM = {
    "stream_messages": ("state.messages", "Messages in a stream"),
    "stream_bytes": ("state.bytes", "Bytes in a stream"),
    "stream_stored_total": ("state.last_seq", "A stream's last sequence"),
}
_CONSUMER = {
    "consumer_backlog": ("num_pending", "Messages not yet delivered"),
    "consumer_unacked": ("num_ack_pending", "Messages delivered and not yet acknowledged"),
    "consumer_redelivered": ("num_redelivered", "Of those, the ones delivered more than once"),
    "consumer_waiting_pulls": ("num_waiting", "Pull requests that wait for messages"),
    "consumer_deliveries_total": ("delivered.consumer_seq", "Deliveries"),
    "consumer_dead_letters_waiting": (
        "jetray.dead_letters_waiting",
        "Dead letters that cannot be stored",
    ),
}
_GROUP = {
    "group_ready_keys": ("ready_keys", "Keys that wait for a member"),
    "group_leased_keys": ("leased_keys", "Keys that a member works on"),
    "group_delayed_keys": ("delayed_keys", "Keys that wait for a retry or a dead letter"),
    "group_parked_keys": ("parked_keys", "Keys that wait for an operator"),
    "group_keyless_messages": ("keyless_messages", "Messages with no key, waiting or delivered"),
}
_STATE = {
    "group_values": ("jetray.values", "Keys that have a value"),
    "group_outputs_waiting": ("jetray.outputs_waiting", "Outputs not yet stored in their streams"),
    "group_outputs_blocked": ("jetray.outputs_blocked", "Of those, the ones that need an operator"),
}
_TIMINGS = {
    "commit": "From proposing an entry to applying it",
    "sync": "One wait for the disk",
    "loop_delay": "How late an actor's loop ran a timer",
}


class _Families:
    """The metric families of one scrape, as a collector for `prometheus_client`."""

    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def add(self, name: str, help_: str, labels: Labels, value: float) -> None:
        kind = "counter" if name.endswith("_total") else "gauge"
        family = self._family(name.removesuffix("_total"), help_, kind)
        family.add_sample(f"jetray_{name}", labels, value)

    def add_all(self, table: dict[str, tuple[str, str]], labels: Labels, fields: Fields) -> None:
        for name, (path, help_) in table.items():
            *outer, last = path.split(".")
            inner = fields
            for key in outer:
                inner = inner.get(key, {})
            self.add(name, help_, labels, inner.get(last, 0))

    def add_histogram(self, name: str, labels: Labels, histogram: Fields) -> None:
        family = self._family(f"{name}_seconds", _TIMINGS[name], "histogram")
        counts = list(accumulate(histogram["counts"]))
        for bound, below in zip([*map(str, BOUNDS_S), "+Inf"], counts, strict=True):
            family.add_sample(f"{family.name}_bucket", labels | {"le": bound}, below)
        family.add_sample(f"{family.name}_count", labels, counts[-1])
        family.add_sample(f"{family.name}_sum", labels, histogram["total_s"])

    def _family(self, name: str, help_: str, kind: str) -> Metric:
        if name not in self._families:
            self._families[name] = Metric(f"jetray_{name}", help_, kind)
        return self._families[name]


async def metrics(stats: ServerStats) -> bytes:
    """Return this node's metrics in Prometheus's text format."""
    out, cache, context = _Families(), stats.info_cache, stats.context
    disk = shutil.disk_usage(stats.data_dir)
    out.add("disk_free_bytes", "Room on the node's disk", {}, disk.free)
    out.add("disk_size_bytes", "The size of the node's disk", {}, disk.total)
    meta_has_leader = context.leader_table.get(META_GROUP) is not None
    out.add("meta_has_leader", "1 while meta has a leader", {}, meta_has_leader)
    if status := await cluster_status(stats):
        _add_status(out, status, context.address.node)
    for claim, info in await cache.infos(filter(cache.is_led_here, cache.claims("stream"))):
        out.add_all(_STREAM, _labels(claim.account, claim.stream), info)
    consumers = await cache.infos(filter(cache.is_led_here, cache.claims("consumer")))
    groups = await cache.query_message_groups(consumers, GroupCalls.info)
    sending = [each for each in consumers if each[1].get("jetray", {}).get("outputs_waiting")]
    outboxes = await cache.query_message_groups(sending, StateCalls.outbox)
    for claim, info in consumers:
        labels = _labels(claim.account, claim.stream, claim.consumer)
        out.add_all(_CONSUMER, labels, info)
        if group := groups.get(claim.raft_group):
            out.add_all(_GROUP, labels, group)
            out.add("group_members", "Members that ask or work", labels, len(group["members"]))
        if info["config"].get("metadata", {}).get(group_api.STATE) == "true":
            out.add_all(_STATE, labels, info)
            _add_outbox(out, labels, outboxes.get(claim.raft_group, {}).get("targets", []))
    return generate_latest(out)


def _add_outbox(out: _Families, labels: Labels, targets: list[Fields]) -> None:
    age_s = max((each.get("age_ns", 0) for each in targets), default=0) / 1e9
    out.add("group_output_age_seconds", "How long the oldest output has waited", labels, age_s)
    full = sum(each.get("full", False) for each in targets)
    out.add("group_full_targets", "Streams for which the outbox takes no more", labels, full)


def _labels(account: str, stream: str, consumer: str = "") -> Labels:
    return {"account": account, "stream": stream} | ({"consumer": consumer} if consumer else {})


def _add_status(out: _Families, status: Fields, node_id: str) -> None:
    """Add the metrics of this node's actors and replicas, from the cluster's status."""
    down = sum(not node["up"] and node["state"] != "removed" for node in status["nodes"])
    out.add("nodes_down", "Nodes that this one does not hear from", {}, down)
    (own,) = (node for node in status["nodes"] if node["id"] == node_id)
    terms: dict[str, int] = {}
    for actor in own["actors"]:
        labels = {"actor": actor["id"], "kind": actor["kind"]}
        out.add("actor_up", "1 if an actor answers", labels, not actor.get("silent"))
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(actor["pid"])
            out.add("actor_memory_bytes", "Resident memory", labels, process.memory_info().rss)
            out.add("actor_cpu_seconds_total", "CPU time", labels, sum(process.cpu_times()[:2]))
        if actor.get("gateway"):
            out.add_all(_GATEWAY, {"actor": actor["id"]}, actor["gateway"])
        for name, histogram in actor.get("timings", {}).items():
            out.add_histogram(name, labels, histogram)
        terms |= {replica["group"]: replica["term"] for replica in actor.get("replicas", ())}

    groups = [(status["meta"], {"kind": "meta"})] if status["meta"] else []
    for stream in status["streams"]:
        account, name = stream["account"], stream["name"]
        groups.append((stream, {"kind": "stream"} | _labels(account, name)))
        for each in stream["consumers"]:
            groups.append((each, {"kind": "consumer"} | _labels(account, name, each["name"])))
    for group, labels in groups:
        for peer in (peer for peer in group["replicas"] if peer["node"] == own["name"]):
            healthy = peer["running"] and not peer["problem"]
            out.add("replica_up", "1 if this node's replica runs", labels, healthy)
            has_leader = bool(group["leader"])
            out.add("replica_has_leader", "1 if its group has a leader", labels, has_leader)
            out.add("replica_lag", "Entries behind its leader", labels, peer["lag"] or 0)
            out.add("replica_elections_total", "Its Raft term", labels, terms.get(group["id"], 0))
