"""The answer to `CONSUMER.INFO`."""

from typing import Any

from jetray.consumer.outcomes import Outcomes
from jetray.consumer.pulls import PullOutlet
from jetray.consumer.push import PushOutlet
from jetray.consumer.tenure import Tenure
from jetray.protocol.api_json import format_time
from jetray.protocol.cluster_api import cluster_info
from jetray.protocol.consumer_api import LARGEST_SEQ, config_json


def consumer_info(
    tenure: Tenure, outlet: PullOutlet | PushOutlet, backlog: int, outcomes: Outcomes
) -> dict[str, Any]:
    port, state, config = tenure.port, tenure.state, tenure.config
    offset_ns = state.clock_offset_ns
    info: dict[str, Any] = {
        "stream_name": tenure.spec.stream,
        "name": tenure.spec.name,
        "created": format_time(tenure.terms.created_ns),
        "config": config_json(config),
        "delivered": _mark(state.delivery, state.cursor, state.delivered_ns, offset_ns),
        "ack_floor": _mark(state.floor_delivery, state.floor_seq, state.acked_ns, offset_ns),
        "num_ack_pending": len(state.pending),
        "num_redelivered": len(state.redelivered),
        "num_waiting": outlet.waiting.count if isinstance(outlet, PullOutlet) else 0,
        "num_pending": backlog + len(state.waiting_replays),
        "cluster": cluster_info(port.view()),
        "ts": format_time(port.now.wall_ns),
    }
    if isinstance(outlet, PushOutlet):
        if outlet.in_use:
            info["push_bound"] = True
    elif config.priority_groups:
        info["priority_groups"] = [outlet.priority.shown()]
    if (left_ns := config.pause_until_ns - port.now.wall_ns) > 0:
        info |= {"paused": True, "pause_remaining": min(left_ns, LARGEST_SEQ)}
    ours = {
        "dead_letters_waiting": len(state.dying) if outcomes.dead_letters.problem else 0,
        "dead_letter_error": outcomes.dead_letters.problem,
        "replays": len(state.replays.seqs),
        "replay_error": outcomes.replay_source.problem,
    }
    if shown := {name: value for name, value in ours.items() if value}:
        info["jetray"] = shown
    return info


def _mark(consumer_seq: int, stream_seq: int, active_ns: int, offset_ns: int) -> dict[str, object]:
    mark: dict[str, object] = {"consumer_seq": consumer_seq, "stream_seq": stream_seq}
    if active_ns:
        mark["last_active"] = format_time(active_ns - offset_ns)
    return mark
