"""Checks that the outputs of groups with state reach their streams, in every account."""

import asyncio
from typing import Any

from jetray.actors.status import ClusterStatus
from jetray.cli.doctor.findings import Finding
from jetray.cli.tables import counted
from jetray.cli.target import ApiSession, RequestFailed, Target
from jetray.gateway.auth.config import DEFAULT_ACCOUNT

_CHECK = "outputs"


async def check_outboxes(target: Target, cluster: ClusterStatus) -> list[Finding]:
    """Report each group whose outputs are blocked or held up, as the nodes' `JSZ` show them."""
    leaders = {each.leader for stream in cluster.streams for each in stream.consumers}
    nodes = [node.name for node in cluster.nodes if node.url and node.name in leaders]
    if not nodes:
        return []
    if target.access:  # then the other checks need no login, so this one must need none
        target = target.logged_in_to(DEFAULT_ACCOUNT)
    try:
        async with target.connect() as session:
            answers = await asyncio.gather(*(_counts_on(session, node) for node in nodes))
    except RequestFailed as error:
        advice = "Run this where a node's client port can be reached, with any TLS options."
        return [Finding(_CHECK, "warning", f"not checked: {error.message}", advice)]
    groups = {name: counts for answer in answers for name, counts in answer.items()}
    findings = [_finding(*each) for each in sorted(groups.items()) if "output_error" in each[1]]
    return findings or [Finding(_CHECK, "ok", "none are blocked or held up")]


async def _counts_on(session: ApiSession, node: str) -> dict[str, dict[str, Any]]:
    """Return the `jetray` field of the info of each consumer on a node, by the consumer's title."""
    request = {"server_name": node, "exact_match": True, "consumer": True}
    jsz = await session.request("$SYS.REQ.SERVER.PING.JSZ", dict[str, Any], request)
    counts = {}
    for account in jsz["data"]["account_details"]:
        where = "" if account["name"] == DEFAULT_ACCOUNT else f" in account {account['name']}"
        for stream in account["stream_detail"]:
            for info in stream["consumer_detail"]:
                counts[f"{stream['name']} > {info['name']}{where}"] = info.get("jetray", {})
    return counts


def _finding(group: str, counts: dict[str, Any]) -> Finding:
    if blocked := counts.get("outputs_blocked"):
        detail = f"{group} has {counted(blocked, 'blocked output')}; {counts['output_error']}"
        advice = "Resume or drop the blocked outputs with `jetray group outputs STREAM GROUP`."
        return Finding(_CHECK, "failure", detail, advice)
    waiting = counted(counts["outputs_waiting"], "waiting output")
    advice = "Bring the stream back, or make room in it. See `jetray group outputs STREAM GROUP`."
    return Finding(_CHECK, "warning", f"{group} has {waiting}; {counts['output_error']}", advice)
