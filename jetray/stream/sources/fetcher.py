"""Fetches messages for a stream from its sources, or from the stream it mirrors (ADR-59, ADR-60).

Each source's cursor is logged with the messages that advance it, so a new leader goes on exactly
where the stream is, even if the stream has been emptied.
"""

from functools import partial
from itertools import chain
from math import inf
from typing import Any

from msgspec import Struct, msgpack, to_builtins
from msgspec.structs import replace

from jetray.protocol.api import errors
from jetray.protocol.api.api_json import parse_time
from jetray.protocol.api.errors import ErrorBody
from jetray.protocol.api.stream_sources import StreamSource
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Job, JobQueue
from jetray.stream.limits import SOURCE_BATCH_BYTES, SOURCE_UNLOGGED
from jetray.stream.sources.consumer_removals import SourceConsumerRemovals
from jetray.stream.sources.former_sources import FormerSource, former_sources
from jetray.stream.sources.ingest import SourceIngest
from jetray.stream.write.admission import Admission
from jetray.wire import sources as wire
from jetray.wire.gateway import ForwardToStream
from jetray.wire.sources import SOURCE_RETRY_S, SOURCE_WAIT_S, SourceBatch, SourceCursor


class _SourceState(Struct):
    """The leader's progress and health for one source."""

    source: StreamSource
    consumer: wire.SourceConsumer
    cursor: SourceCursor | None  # counting what is proposed
    lag: int = 0
    last_reply_s: float = -inf
    error: ErrorBody | None = None
    responsive: bool = False  # the last fetch was answered
    fetching: bool = False
    stuck: bool = False  # a mirror whose origin has used its sequences again
    next_fetch_s: float = 0.0  # infinite while an answer is being stored
    uncommitted: int = 0  # answers proposed and not committed


class SourceFetcher:
    """Keeps one fetch outstanding for each source, and passes the answers to `SourceIngest`."""

    def __init__(self, stream: StreamContext, admission: Admission, jobs: JobQueue) -> None:
        self._replica, self._state, self._contents = stream.replica, stream.state, stream.contents
        self._writer, self._jobs = admission.writer, jobs
        self._ingest = SourceIngest(stream, admission)
        self._sources: dict[str, _SourceState] = {}
        self._formers: dict[str, list[FormerSource]] = {}  # by origin
        self._removals = SourceConsumerRemovals(stream, self._send, self._is_starting)

    def on_configured(self) -> None:
        wanted = {source.key: source for source in self._contents.config.origins}
        for key, upstream in list(self._sources.items()):
            if key not in wanted:
                del self._sources[key]
                self._removals.add(upstream.source, upstream.consumer)
        self._formers = former_sources(self._contents.config.sources, self._state.cursors)
        for source, _ in chain.from_iterable(self._formers.values()):
            self._removals.add(source, self._consumer_for(source))  # an earlier leader may not have
        for key, source in wanted.items():
            self._removals.discard(key)
            if key in self._sources:
                self._sources[key].source = source
                continue
            cursor = self._state.cursors.get(key)
            if cursor is None and self._mirrors and self._contents.last_seq:
                cursor = SourceCursor(self._contents.last_seq, "", 0)
            self._sources[key] = _SourceState(source, self._consumer_for(source), cursor)

    def flush(self) -> None:
        self._removals.flush()
        for upstream in self._sources.values():
            # With a backlog, one answer is fetched while the one before it is replicated.
            if not upstream.fetching and upstream.uncommitted > (upstream.lag > 0):
                continue
            if upstream.next_fetch_s <= self._replica.now.mono_s:
                self._send_fetch(upstream)
            if upstream.next_fetch_s != inf:
                self._replica.schedule_tick(upstream.next_fetch_s)

    def receive(self, reply: SourceBatch | wire.SourceRefused | wire.SourceEnded) -> None:
        if isinstance(reply, wire.SourceEnded):
            self._removals.discard(reply.key)
            return
        upstream = self._sources.get(reply.key)
        if upstream is None or not upstream.fetching:
            return
        if isinstance(reply, wire.SourceRefused):
            self._fail(upstream, reply.error.description if reply.error else None)
        elif reply.requested == upstream.cursor:
            upstream.fetching, upstream.responsive, upstream.next_fetch_s = False, True, inf
            upstream.last_reply_s = self._replica.now.mono_s
            self._jobs.submit(self._store(upstream, reply))

    def info(self) -> dict[str, Any]:
        """Return the `mirror` or `sources` field of the stream's info."""
        shown = list(map(self._describe, self._sources.values()))
        if not shown:
            return {}
        return {"mirror": shown[0]} if self._mirrors else {"sources": shown}

    @property
    def _mirrors(self) -> bool:
        return self._contents.config.mirror is not None

    def _consumer_for(self, source: StreamSource) -> wire.SourceConsumer:
        as_mirror = source.key == self._state.mirrored
        return wire.source_consumer_for(self._contents.spec, source, as_mirror)

    def _is_starting(self, origin: str) -> bool:
        """Whether any source of this origin still waits for its first answer."""
        sources = self._sources.values()
        return any(each.last_reply_s == -inf and each.source.origin == origin for each in sources)

    def _send_fetch(self, upstream: _SourceState) -> None:
        source = upstream.source
        if upstream.fetching:
            missing = f"stream {source.name} does not exist or has no leader"
            slow = "" if upstream.error else f"remote {source.remote} is slow to answer"
            self._fail(upstream, slow if source.remote else missing)
        fetch = wire.SourceFetch(
            source.key,
            upstream.cursor,
            self._state.cursors.get(source.key),
            source.opt_start_seq,
            parse_time(source.opt_start_time) if source.opt_start_time else None,
            [text.encode() for text in source.filters],
            upstream.consumer,
            upstream.responsive,
            0 if upstream.stuck else SOURCE_BATCH_BYTES,
        )
        timeout_s = 2 * SOURCE_RETRY_S + SOURCE_WAIT_S * upstream.responsive
        upstream.fetching, upstream.next_fetch_s = True, self._replica.now.mono_s + timeout_s
        self._send(source, fetch)

    def _send(self, source: StreamSource, request: wire.SourceFetch | wire.EndSource) -> None:
        account, data = self._contents.spec.account, msgpack.encode(request)
        forward = ForwardToStream(account, source.name, data, source.remote)
        for gateway in self._replica.gateways()[:1]:
            self._replica.send_to_gateway(gateway, forward)

    def _fail(self, upstream: _SourceState, reason: str | None) -> None:
        upstream.fetching = upstream.responsive = False
        upstream.next_fetch_s = self._replica.now.mono_s + SOURCE_RETRY_S
        if reason:
            failed = errors.MIRROR_FAILED if self._mirrors else errors.SOURCE_FAILED
            upstream.error = failed(reason).body

    def _store(self, upstream: _SourceState, result: SourceBatch) -> Job:
        """Stage and propose a fetched batch, together with the cursor that follows it."""
        key, start, seqs = result.key, result.start, result.batch.seqs
        if self._sources.get(key) is not upstream:
            return
        upstream.lag = result.lag
        upstream.stuck = self._mirrors and start.seq < self._writer.pending.last_seq
        if upstream.stuck:
            self._fail(upstream, None)
            upstream.lag = max(upstream.lag, 1)
            upstream.next_fetch_s = self._replica.now.mono_s + SOURCE_WAIT_S
            upstream.error = errors.MIRROR_FAILED(
                f"stream {upstream.source.name} was recreated or lost messages, and a mirror cannot"
                " renumber its own: delete the mirror and create it again"
            ).body
            return
        formers = self._formers.get(upstream.source.origin, ())
        count, error = yield from self._ingest.stage(upstream.source, start, result.batch, formers)
        upstream.cursor, upstream.error = _advanced(upstream.source, result, count), None
        upstream.lag += len(seqs) - count
        cursor, writer = upstream.cursor, self._writer
        # A whole mirror ends where its origin does, so that a promotion reuses no sequence.
        whole_mirror = self._mirrors and not upstream.source.filters
        skips = whole_mirror and cursor.seq > writer.pending.last_seq
        if count or skips or _worth_logging(cursor, self._state.cursors.get(key)):
            writer.set_cursor(key, cursor)
        yield from writer.propose_draft()
        if skips:
            writer.propose_skip(cursor.seq)
        upstream.next_fetch_s = 0
        if count:
            upstream.uncommitted += 1
            self._replica.after_commit(partial(self._on_committed, upstream))
        if error:
            self._fail(upstream, error.body.description)

    def _on_committed(self, upstream: _SourceState) -> None:
        upstream.uncommitted -= 1

    def _describe(self, upstream: _SourceState) -> dict[str, Any]:
        source, stored = upstream.source, self._state.cursors.get(upstream.source.key)
        silent_s = self._replica.now.mono_s - upstream.last_reply_s
        optional = {
            "seq": not self._mirrors and stored and stored.seq,
            "external": source.external,
            "error": upstream.error,
            "filter_subject": source.filter_subject,
            "subject_transforms": to_builtins(source.subject_transforms),
        }
        return {
            "name": source.name,
            "lag": upstream.lag,
            "active": -1 if silent_s == inf else int(silent_s * 1e9),
            **{name: value for name, value in optional.items() if value},
        }


def _worth_logging(cursor: SourceCursor, logged: SourceCursor | None) -> bool:
    """Whether a cursor that brings no messages differs enough from the logged one for an entry."""
    if logged is None or logged != replace(cursor, seq=logged.seq, time_ns=logged.time_ns):
        return True
    first_time = bool(cursor.time_ns and not logged.time_ns)
    return first_time or not 0 <= cursor.seq - logged.seq < SOURCE_UNLOGGED


def _advanced(source: StreamSource, result: SourceBatch, count: int) -> SourceCursor:
    """Return the source's cursor once the first `count` messages of the answer are stored."""
    stripping = tuple(at for at, rule in enumerate(source.subject_transforms) if rule.dest == ">")
    start, requested, batch = result.start, result.requested, result.batch
    if requested is None:
        since = start.seq
    elif requested.began_after_seq is not None:
        since = min(requested.began_after_seq, start.seq)
    elif source.opt_start_time:
        since = start.seq  # where that time was is not known, but it was no later than this
    else:
        since = max(source.opt_start_seq - 1, 0)
    seq, time_ns = start.seq, start.time_ns
    if count == len(batch.seqs):
        seq, time_ns = result.upto, result.upto_ns or start.time_ns
    elif count:
        seq, time_ns = batch.seqs[count - 1], batch.times[count - 1] if source.remote else 0
    return replace(start, seq=seq, time_ns=time_ns, began_after_seq=since, stripping=stripping)
