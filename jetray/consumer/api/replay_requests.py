"""Queues the dead letters that a gateway has found for a replay, for the consumer to deliver.

Queueing the same dead letter twice is harmless. One whose original the consumer has yet to finish
is skipped, and stays in its stream.
"""

from msgspec.structs import replace

from jetray.consumer.acks.handler import AckHandler
from jetray.consumer.context import LeaderContext
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.limits import MAX_REPLAYS
from jetray.consumer.state.replays import Replay
from jetray.protocol.api import dead_letters
from jetray.protocol.api.consumer_api import DEAD_LETTER
from jetray.protocol.api.dead_letters import OriginalMessage
from jetray.protocol.api.group_api import REPLAY_FAILED, is_in_header, key_reader
from jetray.protocol.subjects import matches
from jetray.wire.api_bodies import QueueReplaysRequest, QueueReplaysResponse


def queue_replays(
    context: LeaderContext, session: StreamSession, acks: AckHandler, request: QueueReplaysRequest
) -> QueueReplaysResponse:
    """Queue dead letters for delivery again. Queueing the same one twice is harmless."""
    state = context.state
    if not context.config.dead_letter:
        raise REPLAY_FAILED(f"the consumer has no {DEAD_LETTER}")
    finished = set(state.replays.finished.get(request.stream, ()))
    unfinished = state.unfinished | state.pending_originals | session.backlog.seqs
    last_seq, filters = max(state.cursor, session.searched_seq), context.config.filters or [b">"]
    added: dict[int, Replay] = {}
    replayed = skipped = 0
    for seq, time_ns, block in request.dead_letters:
        copy, origin = (seq, time_ns), dead_letters.original_of(block)
        if copy in finished:
            continue
        if (
            origin is None
            or origin.seq > last_seq
            or origin.seq in unfinished
            or not any(matches(each, origin.subject) for each in filters)
        ):
            skipped += 1
            continue
        replay = added.get(origin.seq) or state.replays.by_seq.get(origin.seq)
        if replay is None:
            key = _key_of(context.config.group_key, origin, block)
            replay = Replay(request.stream, (), origin.time_ns, key, origin.deliveries)
        elif (
            # Only another copy of the same dead letter may join a replay, and be deleted with it.
            (replay.stream, replay.time_ns, replay.deliveries)
            != (request.stream, origin.time_ns, origin.deliveries)
            or origin.seq in state.dead_lettering
            or origin.seq in state.group.obsolete
        ):
            skipped += 1
            continue
        if copy not in replay.copies:
            added[origin.seq] = replace(replay, copies=(*replay.copies, copy))
        replayed += 1
    if len(state.replays.seqs) + len(added.keys() - state.replays.by_seq.keys()) > MAX_REPLAYS:
        raise REPLAY_FAILED(f"a consumer can have {MAX_REPLAYS} unfinished replays at most")
    if added:
        acks.add_replays(added)
    return QueueReplaysResponse(replayed, skipped)


def _key_of(setting: str, origin: OriginalMessage, block: bytes) -> bytes:
    """Find a replay's key by the present setting: a recreated group may have another."""
    if not setting:
        return b""
    text = dead_letters.replay_headers(block) if is_in_header(setting) else origin.subject
    return key_reader(setting)([text])[0] or origin.key
