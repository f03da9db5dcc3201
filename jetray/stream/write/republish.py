"""Publishes stored messages again, to core subscribers (ADR-28).

A message is republished at most once, and never on a subject where it could pass for an ack, a
request or an advisory.
"""

import re
from collections.abc import Iterator
from functools import cache

from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.stream_sources import Republish
from jetray.protocol.headers import extend
from jetray.protocol.transforms import Transform
from jetray.store.format.run import MessageRun
from jetray.stream.context import StreamContext
from jetray.stream.limits import SOURCE_BATCH_BYTES
from jetray.stream.state.subjects.seq_lists import last_upto
from jetray.wire.gateway import Replies

# A stored message must not pass for an ack, a request or an advisory.
_RESERVED = re.compile(rb"\$JS\.(?:API|ACK|FC|SNAPSHOT|EVENT|[^.]+\.API)(?:\.|\Z)|\$JETRAY\.")


class Republisher:
    """Builds the core NATS messages that a stream's `republish` config asks for."""

    def __init__(self, stream: StreamContext, wanted: Republish) -> None:
        self._stream = stream
        self._headers_only = wanted.headers_only
        self._transform = Transform(wanted.src, wanted.dest, stream.replica.random)

    def messages(self, run: MessageRun) -> Iterator[Replies]:
        """Yield the run's republished messages. Call it before the run evicts anything."""
        contents, registry = self._stream.contents, self._stream.registry
        account, name = contents.spec.account, contents.config.name.encode()
        out, size_bytes = Replies(account, [], [], []), 0
        before: dict[bytes, int] = {}
        is_kept = cache(registry.has_consumer) if registry.retention == "interest" else None
        for at, (subject, payload) in enumerate(zip(run.subjects, run.payloads, strict=True)):
            to = self._transform.apply(subject)
            if to is None or (to.startswith(b"$J") and _RESERVED.match(to)):
                continue
            if is_kept and not is_kept(subject):
                continue
            seq = run.seqs[at] if run.seqs else run.first_seq + at
            time_ns = run.times[at] if run.times else run.time_ns + at
            last_seq = before.get(subject) or last_upto(contents.table.get(subject), seq)
            before[subject] = seq
            fields = [
                (b"Nats-Stream", name),
                (b"Nats-Subject", subject),
                (b"Nats-Sequence", b"%d" % seq),
                (b"Nats-Time-Stamp", format_time(time_ns).encode()),
                (b"Nats-Last-Sequence", b"%d" % last_seq),
            ]
            if self._headers_only:
                fields.append((b"Nats-Msg-Size", b"%d" % len(payload)))
            assert out.headers is not None
            out.subjects.append(to)
            out.headers.append(extend(run.headers[at], fields))
            out.payloads.append(b"" if self._headers_only else payload)
            size_bytes += len(out.headers[-1]) + len(out.payloads[-1])
            if size_bytes > SOURCE_BATCH_BYTES:
                yield out
                out, size_bytes = Replies(account, [], [], []), 0
        if out.subjects:
            yield out
