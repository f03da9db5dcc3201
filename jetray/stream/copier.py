"""A leader's following of its sources, or of the stream that it mirrors (ADR-59, ADR-60).

Each one's place is logged with the messages that bring it there, so a new leader goes on exactly
where the stream is, even if the stream has been emptied.
"""

from functools import partial
from itertools import chain
from math import inf
from typing import Any

from msgspec import msgpack, to_builtins
from msgspec.structs import replace

from jetray.protocol import errors
from jetray.protocol.api_json import parse_time
from jetray.protocol.errors import ErrorBody
from jetray.protocol.stream_sources import StreamSource
from jetray.protocol.traffic import Forward
from jetray.replica.machine import Port
from jetray.stream.copy_letters import (
    Copies,
    CopyAsk,
    CopyEnd,
    CopyEnded,
    CopyRefused,
    Holder,
    holder_for,
)
from jetray.stream.copying import Copying
from jetray.stream.entries import Place
from jetray.stream.former_sources import Former, former_sources
from jetray.stream.holder_removals import HolderRemovals
from jetray.stream.jobs import Intake, Job
from jetray.stream.limits import COPY_BYTES, COPY_RETRY_S, COPY_UNLOGGED, COPY_WAIT_S
from jetray.stream.state import State
from jetray.stream.writer import Writer


class _Link:
    def __init__(self, source: StreamSource, holder: Holder, place: Place | None) -> None:
        self.source = source
        self.holder = holder
        self.place = place  # counting what is proposed
        self.lag = 0
        self.heard_s = -inf
        self.error: ErrorBody | None = None
        self.answering = False  # the last question was answered
        self.asking = False
        self.stuck = False  # a mirror whose origin has used its sequences again
        self.ask_s = 0.0  # when to ask, or to ask again; infinite while an answer is being stored
        self.unstored = 0  # answers proposed and not committed


class Copier:
    def __init__(
        self, port: Port, state: State, copying: Copying, writer: Writer, intake: Intake
    ) -> None:
        self._port = port
        self._state = state
        self._contents = state.contents
        self._copying = copying
        self._writer = writer
        self._intake = intake
        self._links: dict[str, _Link] = {}
        self._formers: dict[str, list[Former]] = {}  # by origin
        self._removals = HolderRemovals(port, state, self._send, self._is_starting)

    def configured(self) -> None:
        wanted = {source.key: source for source in self._contents.config.origins}
        for key, link in list(self._links.items()):
            if key not in wanted:
                del self._links[key]
                self._removals.add(link.source, link.holder)
        self._formers = former_sources(self._contents.config.sources, self._state.places)
        for source, _ in chain.from_iterable(self._formers.values()):
            self._removals.add(source, self._holder(source))  # an earlier leader may not have
        for key, source in wanted.items():
            self._removals.discard(key)
            if key in self._links:
                self._links[key].source = source
                continue
            place = self._state.places.get(key)
            if place is None and self._mirrors and self._contents.last_seq:
                place = Place(self._contents.last_seq, "", 0)
            self._links[key] = _Link(source, self._holder(source), place)

    def flush(self) -> None:
        self._removals.flush()
        for link in self._links.values():
            # With a backlog, one answer is fetched while the one before it is replicated.
            if not link.asking and link.unstored > (link.lag > 0):
                continue
            if link.ask_s <= self._port.now.mono_s:
                self._ask(link)
            if link.ask_s != inf:
                self._port.wake(link.ask_s)

    def receive(self, letter: Copies | CopyRefused | CopyEnded) -> None:
        if isinstance(letter, CopyEnded):
            self._removals.discard(letter.key)
            return
        link = self._links.get(letter.key)
        if link is None or not link.asking:
            return
        if isinstance(letter, CopyRefused):
            self._fail(link, letter.error.description if letter.error else None)
        elif letter.asked == link.place:
            link.asking, link.answering, link.ask_s = False, True, inf
            link.heard_s = self._port.now.mono_s
            self._intake.submit(self._store(link, letter))

    def info(self) -> dict[str, Any]:
        shown = list(map(self._describe, self._links.values()))
        if not shown:
            return {}
        return {"mirror": shown[0]} if self._mirrors else {"sources": shown}

    @property
    def _mirrors(self) -> bool:
        return self._contents.config.mirror is not None

    def _holder(self, source: StreamSource) -> Holder:
        return holder_for(self._contents.spec, source, source.key == self._state.mirrored)

    def _is_starting(self, origin: str) -> bool:
        links = self._links.values()
        return any(link.heard_s == -inf and link.source.origin == origin for link in links)

    def _ask(self, link: _Link) -> None:
        source = link.source
        if link.asking:
            missing = f"stream {source.name} does not exist or has no leader"
            slow = "" if link.error else f"remote {source.remote} is slow to answer"
            self._fail(link, slow if source.remote else missing)
        ask = CopyAsk(
            source.key,
            link.place,
            self._state.places.get(source.key),
            source.opt_start_seq,
            parse_time(source.opt_start_time) if source.opt_start_time else None,
            [text.encode() for text in source.filters],
            link.holder,
            link.answering,
            0 if link.stuck else COPY_BYTES,
        )
        link.asking = True
        link.ask_s = self._port.now.mono_s + 2 * COPY_RETRY_S + COPY_WAIT_S * link.answering
        self._send(source, ask)

    def _send(self, source: StreamSource, letter: CopyAsk | CopyEnd) -> None:
        for gateway in self._port.gateways()[:1]:
            account, data = self._contents.spec.account, msgpack.encode(letter)
            self._port.answer(gateway, Forward(account, source.name, data, source.remote))

    def _fail(self, link: _Link, reason: str | None) -> None:
        link.asking = link.answering = False
        link.ask_s = self._port.now.mono_s + COPY_RETRY_S
        if reason:
            failed = errors.MIRROR_FAILED if self._mirrors else errors.SOURCE_FAILED
            link.error = failed(reason).body

    def _store(self, link: _Link, copies: Copies) -> Job:
        key, start, seqs = copies.key, copies.start, copies.batch.seqs
        if self._links.get(key) is not link:
            return
        link.lag = copies.lag
        link.stuck = self._mirrors and start.seq < self._copying.last_seq
        if link.stuck:
            self._fail(link, None)
            link.lag, link.ask_s = max(link.lag, 1), self._port.now.mono_s + COPY_WAIT_S
            link.error = errors.MIRROR_FAILED(
                f"stream {link.source.name} was recreated or lost messages, and a mirror cannot"
                " renumber its own: delete the mirror and create it again"
            ).body
            return
        formers = self._formers.get(link.source.origin, ())
        count, error = yield from self._copying.stage(link.source, start, copies.batch, formers)
        link.place, link.error = _advanced(link.source, copies, count), None
        link.lag += len(seqs) - count
        logged, upto = self._state.places.get(key), link.place.seq
        # A whole mirror ends where its origin does, so that a promotion reuses no sequence.
        skips = self._mirrors and not link.source.filters and upto > self._copying.last_seq
        if (
            count
            or skips
            or logged is None
            or logged != replace(link.place, seq=logged.seq, time_ns=logged.time_ns)
            or (link.place.time_ns and not logged.time_ns)
            or not 0 <= upto - logged.seq < COPY_UNLOGGED
        ):
            self._writer.note.places[key] = link.place
        yield from self._writer.send(None)
        if skips:
            self._copying.skip(upto)
        link.ask_s = 0
        if count:
            link.unstored += 1
            self._port.read(partial(self._committed, link))
        if error:
            self._fail(link, error.body.description)

    def _committed(self, link: _Link) -> None:
        link.unstored -= 1

    def _describe(self, link: _Link) -> dict[str, Any]:
        source, stored = link.source, self._state.places.get(link.source.key)
        silent_s = self._port.now.mono_s - link.heard_s
        optional = {
            "seq": not self._mirrors and stored and stored.seq,
            "external": source.external,
            "error": link.error,
            "filter_subject": source.filter_subject,
            "subject_transforms": to_builtins(source.subject_transforms),
        }
        return {
            "name": source.name,
            "lag": link.lag,
            "active": -1 if silent_s == inf else int(silent_s * 1e9),
            **{name: value for name, value in optional.items() if value},
        }


def _advanced(source: StreamSource, copies: Copies, count: int) -> Place:
    """The source's place once the first `count` messages of the answer are stored."""
    stripping = tuple(at for at, rule in enumerate(source.subject_transforms) if rule.dest == ">")
    start, asked, batch = replace(copies.start, stripping=stripping), copies.asked, copies.batch
    if asked is None:
        since = start.seq
    elif asked.since is not None:
        since = min(asked.since, start.seq)
    elif source.opt_start_time:
        since = start.seq  # where that time was is not known, but it was no later than this
    else:
        since = max(source.opt_start_seq - 1, 0)
    if count == len(batch.seqs):
        return replace(start, since=since, seq=copies.upto, time_ns=copies.upto_ns or start.time_ns)
    if not count:
        return replace(start, since=since)
    time_ns = batch.times[count - 1] if source.remote else 0
    return replace(start, since=since, seq=batch.seqs[count - 1], time_ns=time_ns)
