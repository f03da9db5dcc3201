"""Builds the response to `CONSUMER.INFO`, from the leader's speculative state.

The caller sends it only once that state has committed.
"""

from typing import Any

from jetray.consumer.acks.handler import AckHandler
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.pull import PullSink
from jetray.consumer.delivery.push import PushSink
from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.cluster_api import cluster_info
from jetray.protocol.api.consumer_api import LARGEST_SEQ, config_json


def consumer_info(
    context: LeaderContext, sink: PullSink | PushSink, backlog: int, ack_handler: AckHandler
) -> dict[str, Any]:
    replica, state, config = context.replica, context.state, context.config
    offset_ns = state.clock_offset_ns
    info: dict[str, Any] = {
        "stream_name": context.spec.stream,
        "name": context.spec.name,
        "created": format_time(context.definition.created_ns),
        "config": config_json(config),
        "delivered": _mark(state.consumer_seq, state.cursor, state.delivered_ns, offset_ns),
        "ack_floor": _mark(
            state.floor_consumer_seq, state.ack_floor_seq, state.acked_ns, offset_ns
        ),
        "num_ack_pending": len(state.pending),
        "num_redelivered": len(state.redelivered),
        "num_waiting": sink.waiting.count if isinstance(sink, PullSink) else 0,
        "num_pending": backlog + len(state.waiting_replays),
        "cluster": cluster_info(replica.raft_group_view()),
        "ts": format_time(replica.now.wall_ns),
    }
    if isinstance(sink, PushSink):
        if sink.in_use:
            info["push_bound"] = True
    elif config.priority_groups:
        info["priority_groups"] = [sink.priority.info()]
    if (left_ns := config.pause_until_ns - replica.now.wall_ns) > 0:
        info |= {"paused": True, "pause_remaining": min(left_ns, LARGEST_SEQ)}
    ours = {
        "dead_letters_waiting": len(state.dead_lettering)
        if ack_handler.dead_letters.problem
        else 0,
        "dead_letter_error": ack_handler.dead_letters.problem,
        "replays": len(state.replays.seqs),
        "replay_error": ack_handler.replay_reader.problem,
    }
    if shown := {name: value for name, value in ours.items() if value}:
        info["jetray"] = shown
    return info


def _mark(consumer_seq: int, stream_seq: int, active_ns: int, offset_ns: int) -> dict[str, object]:
    mark: dict[str, object] = {"consumer_seq": consumer_seq, "stream_seq": stream_seq}
    if active_ns:
        mark["last_active"] = format_time(active_ns - offset_ns)
    return mark
