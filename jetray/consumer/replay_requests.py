"""Takes the dead letters that a gateway has found for a replay, and queues them for delivery."""

from msgspec import to_builtins
from msgspec.structs import replace

from jetray.consumer.limits import MOST_REPLAYS
from jetray.consumer.outcomes import Outcomes
from jetray.consumer.replays import Replay
from jetray.consumer.requests import Fields
from jetray.consumer.source import Source
from jetray.consumer.tenure import Tenure
from jetray.protocol import dead_letters
from jetray.protocol.api_json import decode_request
from jetray.protocol.consumer_api import DEAD_LETTER
from jetray.protocol.dead_letters import Origin, Queued, QueueRequest
from jetray.protocol.group_api import REPLAY_FAILED, is_in_header, key_reader
from jetray.protocol.subjects import matches


def queue_replays(tenure: Tenure, source: Source, outcomes: Outcomes, body: bytes) -> Fields:
    """Sending the same dead letter again is harmless."""
    request, state = decode_request(body, QueueRequest), tenure.state
    if not tenure.config.dead_letter:
        raise REPLAY_FAILED(f"the consumer has no {DEAD_LETTER}")
    finished = set(state.replays.finished.get(request.stream, ()))
    unfinished = state.unfinished | state.pending_originals | source.backlog.seqs
    last_seq, filters = max(state.cursor, source.searched), tenure.config.filters or [b">"]
    added: dict[int, Replay] = {}
    replayed = skipped = 0
    for seq, time_ns, block in request.letters:
        copy, origin = (seq, time_ns), dead_letters.origin_of(block)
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
            key = _key_of(tenure.config.group_key, origin, block)
            replay = Replay(request.stream, (), origin.time_ns, key, origin.deliveries)
        elif (
            # Only another copy of the same dead letter may join a replay, and be deleted with it.
            (replay.stream, replay.time_ns, replay.deliveries)
            != (request.stream, origin.time_ns, origin.deliveries)
            or origin.seq in state.dying
            or origin.seq in state.holds.void
        ):
            skipped += 1
            continue
        if copy not in replay.copies:
            added[origin.seq] = replace(replay, copies=(*replay.copies, copy))
        replayed += 1
    if len(state.replays.seqs) + len(added.keys() - state.replays.by_seq.keys()) > MOST_REPLAYS:
        raise REPLAY_FAILED(f"a consumer can have {MOST_REPLAYS} unfinished replays at most")
    if added:
        outcomes.add_replays(added)
    return dict(to_builtins(Queued(replayed, skipped)))


def _key_of(setting: str, origin: Origin, block: bytes) -> bytes:
    """By the present setting, since the group may have been created again with another."""
    if not setting:
        return b""
    text = dead_letters.replayed(block) if is_in_header(setting) else origin.subject
    return key_reader(setting)([text])[0] or origin.key
