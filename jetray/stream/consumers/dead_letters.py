"""serve_dead_letters, _stored."""

from functools import partial

from pyroaring import BitMap64

from jetray.protocol.api.dead_letters import DeadLetterRef
from jetray.replica.machine import ReplicaContext
from jetray.store.errors import Damaged
from jetray.stream.consumers.proposer import RegistryProposer
from jetray.stream.consumers.registry import RemoveAckedMessages
from jetray.stream.state.contents import MessageSet
from jetray.wire.batch import StoredBatch
from jetray.wire.bitmaps import pack
from jetray.wire.consumer_feed import DeadLettersDone, DeleteDeadLetters, ReadDeadLetters
from jetray.wire.envelope import Address


def serve_dead_letters(
    replica: ReplicaContext,
    contents: MessageSet,
    writer: RegistryProposer,
    consumer: Address,
    envelope: ReadDeadLetters | DeleteDeadLetters,
) -> None:
    """Read or delete dead letters for a consumer. Call it once the leadership is confirmed.

    A consumer that gets no answer asks again.
    """
    stored = _stored(contents, envelope.copies)
    done = DeadLettersDone(envelope.request_id, StoredBatch([], [], [], [], []), [])
    if isinstance(envelope, ReadDeadLetters):
        seqs = [seq for seq, _ in envelope.copies if seq in stored]
        done.removed = [seq for seq, _ in envelope.copies if seq not in stored]
        try:
            done.batch = contents.messages.read(seqs, envelope.max_bytes)
        except Damaged:
            return
    elif stored and not (contents.config.deny_delete or contents.config.sealed):
        writer.propose(
            RemoveAckedMessages(pack(stored)), partial(replica.send_to_machine, consumer, done)
        )
        return
    replica.send_to_machine(consumer, done)


def _stored(contents: MessageSet, copies: list[DeadLetterRef]) -> BitMap64:
    times = dict(copies)
    live = BitMap64(times) & contents.live
    found = zip(live, contents.messages.times(live), strict=True)
    return BitMap64([seq for seq, time_ns in found if time_ns == times[seq]])
