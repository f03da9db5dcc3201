"""A stream leader's part in replays: it serves dead letters, and stores republished ones.

A dead letter is named by its sequence and its time, so that a stream that was created again or
recovered by force never gives out or deletes another message in its place.
"""

from functools import partial

from msgspec import msgpack
from pyroaring import BitMap64

from jetray.protocol.dead_letters import Reference, Republication
from jetray.protocol.errors import ApiError
from jetray.protocol.group_api import REPLAY_FAILED
from jetray.protocol.letters import Address
from jetray.protocol.stream_api import StreamConfig
from jetray.protocol.subjects import is_valid_literal, matches
from jetray.protocol.traffic import Request, Response
from jetray.protocol.transforms import Transform
from jetray.replica.machine import Port
from jetray.store.damage import Damaged
from jetray.store.messages import Batch
from jetray.stream import marks
from jetray.stream.admission import Admission
from jetray.stream.bitmaps import pack
from jetray.stream.contents import Contents
from jetray.stream.feed_letters import DeadLettersDone, DeleteDeadLetters, ReadDeadLetters
from jetray.stream.feed_registry import Acked
from jetray.stream.feed_writer import FeedWriter
from jetray.stream.jobs import Job, Later
from jetray.stream.writer import Writer


def serve_dead_letters(
    port: Port,
    contents: Contents,
    writer: FeedWriter,
    consumer: Address,
    letter: ReadDeadLetters | DeleteDeadLetters,
) -> None:
    """Call it once the leadership is confirmed. With no answer, the consumer asks again."""
    stored = _stored(contents, letter.copies)
    done = DeadLettersDone(letter.number, Batch([], [], [], [], []), [])
    if isinstance(letter, ReadDeadLetters):
        seqs = [seq for seq, _ in letter.copies if seq in stored]
        done.gone = [seq for seq, _ in letter.copies if seq not in stored]
        try:
            done.batch = contents.messages.read(seqs, letter.room_bytes)
        except Damaged:
            return
    elif stored and not (contents.config.deny_delete or contents.config.sealed):
        writer.propose(Acked(pack(stored)), partial(port.tell, consumer, done))
        return
    port.tell(consumer, done)


def republish(
    port: Port,
    contents: Contents,
    admission: Admission,
    writer: Writer,
    gateway: Address,
    request: Request,
) -> Job:
    """Store a dead letter as a new message. Its subject has been transformed once already."""
    message = msgpack.decode(request.body, type=Republication)
    header, body = marks.without_status(message.headers), b"{}"
    while True:
        write = marks.Write(
            [message.subject], [header], [message.payload], {0: marks.read_marks(header)}
        )
        try:
            _check_subject(contents.config, message.subject)
            admission.screen(header, message.payload)
            admission.check_kept(message.subject, header, message.payload)
            admission.admit(write)
        except Later as later:
            yield from later.job
            continue
        except ApiError as error:
            body = error.response("system_response")
        break
    yield from writer.send(None)
    lost = partial(port.answer, gateway, Response(request.id, None))  # its id makes a repeat safe
    port.read(partial(port.answer, gateway, Response(request.id, body)), lost)


def _stored(contents: Contents, copies: list[Reference]) -> BitMap64:
    times = dict(copies)
    live = BitMap64(times) & contents.live
    found = zip(live, contents.messages.times(live), strict=True)
    return BitMap64([seq for seq, time_ns in found if time_ns == times[seq]])


def _check_subject(config: StreamConfig, subject: bytes) -> None:
    """Only what a publish to the stream could have stored, since that is what was permitted."""
    filters = [each.encode() for each in config.subjects]
    if filters and (rule := config.subject_transform) and rule.dest:
        filters.append(Transform(rule.src, rule.dest).reach)
    if not is_valid_literal(subject) or not any(matches(each, subject) for each in filters):
        raise REPLAY_FAILED(f"the stream does not listen to {subject.decode(errors='replace')}")
