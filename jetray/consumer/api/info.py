"""Builds the response to `CONSUMER.INFO`, from the leader's speculative state.

The caller sends it only once that state has committed.
"""

from typing import Any

from jetray.consumer.acks.handler import AckHandler
from jetray.consumer.api.group_views import target_infos
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.pull import PullSink
from jetray.consumer.delivery.push import PushSink
from jetray.consumer.groups.commit_handler import CommitHandler
from jetray.consumer.state.delivery_state import DeliveryState
from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.consumer_api import LARGEST_SEQ, config_json
from jetray.replica.cluster_info import cluster_info


def consumer_info(
    context: LeaderContext, sink: PullSink | PushSink, backlog: int, ack_handler: AckHandler
) -> dict[str, Any]:
    replica, state, config = context.replica, context.state, context.config
    info: dict[str, Any] = {
        "stream_name": context.spec.stream,
        "name": context.spec.name,
        "created": format_time(context.definition.created_ns),
        "config": config_json(config),
        "delivered": _seqs(state, state.consumer_seq, state.cursor, state.delivered_ns),
        "ack_floor": _seqs(state, state.floor_consumer_seq, state.ack_floor_seq, state.acked_ns),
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
    problem = ack_handler.dead_letters.problem
    extensions: dict[str, object] = {
        "dead_letters_waiting": len(state.dead_lettering) if problem else 0,
        "dead_letter_error": problem,
        "replays": len(state.replays.seqs),
        "replay_error": ack_handler.replay_reader.problem,
    }
    if isinstance(ack_handler, CommitHandler):
        extensions |= _state_summary(context, ack_handler)
    if shown := {name: value for name, value in extensions.items() if value}:
        info["jetray"] = shown
    return info


def _state_summary(context: LeaderContext, commits: CommitHandler) -> dict[str, object]:
    targets = target_infos(context, commits)
    problems = [f"stream {each.stream}: {each.reason}" for each in targets if each.reason]
    return {
        "values": context.record_store.value_count,
        "records_damaged": len(context.replica.messages.damaged),
        "outputs_waiting": sum(each.outputs for each in targets),
        "outputs_blocked": sum(each.outputs for each in targets if each.state == "blocked"),
        "output_error": problems[0] if problems else "",
    }


def _seqs(state: DeliveryState, consumer_seq: int, stream_seq: int, at_ns: int) -> dict[str, Any]:
    """Return a `SequenceInfo`. `at_ns` is on the consumer's own clock."""
    active = {"last_active": format_time(at_ns - state.clock_offset_ns)} if at_ns else {}
    return {"consumer_seq": consumer_seq, "stream_seq": stream_seq, **active}
