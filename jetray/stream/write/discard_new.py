"""The limits of a stream with `discard: new`, which refuses a write instead of evicting.

A write is accepted or refused as a whole.
"""

from collections import Counter
from collections.abc import Collection

from pyroaring import BitMap64

from jetray.protocol.api import errors
from jetray.stream.jobs import RetryLater
from jetray.stream.state.contents import MessageSet
from jetray.stream.state.subject_table import unpacked, without
from jetray.stream.write.pending import PendingWrites
from jetray.wire.bitmaps import oldest


def check_discard_new(
    contents: MessageSet,
    pending: PendingWrites,
    subjects: list[bytes],
    size_bytes: int,
    rolled_up: Collection[bytes],
) -> None:
    """Refuse a write that would exceed `max_msgs`, `max_bytes` or `max_msgs_per_subject`.

    Pending writes count in full, so a refusal first waits for any that may free room. `rolled_up`
    has the subjects that the write replaces, and `b""` if it replaces all.
    """
    config = contents.config
    problem = _stream_problem(contents, pending, len(subjects), size_bytes)
    if problem and config.max_msgs_per_subject > 0 and not pending.subjects:
        freed = _displaced(contents, subjects)
        count, size_bytes = len(subjects) - len(freed), size_bytes - contents.size_of_stored(freed)
        problem = _stream_problem(contents, pending, count, size_bytes)
    if config.discard_new_per_subject and b"" not in rolled_up:
        written = Counter(subjects).items() if len(subjects) > 1 else ((subjects[0], 1),)
        for subject, count in written:
            if subject not in rolled_up:
                count += _unexpired_count(contents, subject) + pending.count_of(subject)
            if count > config.max_msgs_per_subject:
                problem = "maximum messages per subject exceeded"
    if not problem:
        return
    replacing = config.max_msgs_per_subject > 0 and not config.discard_new_per_subject
    may_free = replacing or config.allow_rollup_hdrs or config.retention == "interest"
    if (pending.subjects and may_free) or pending.pending_removal.intersect(contents.live):
        raise RetryLater
    raise errors.STORE_FAILED(problem)


def _unexpired_count(contents: MessageSet, subject: bytes) -> int:
    if expired := contents.expired():
        return len(without(contents.table.get(subject), expired))
    return contents.table.count(subject)


def _stream_problem(
    contents: MessageSet, pending: PendingWrites, count: int, size_bytes: int
) -> str:
    config = contents.config
    if 0 < config.max_msgs < contents.count + len(pending.subjects) + count:
        return "maximum messages exceeded"
    if 0 < config.max_bytes < contents.size_bytes + pending.size_bytes + size_bytes:
        return "maximum bytes exceeded"
    return ""


def _displaced(contents: MessageSet, subjects: list[bytes]) -> BitMap64:
    """Return the messages that `max_msgs_per_subject` evicts to make room for these subjects."""
    displaced = BitMap64()
    for subject, count in Counter(subjects).items():
        seqs = unpacked(contents.table.get(subject))
        displaced |= oldest(seqs, len(seqs) + count - contents.config.max_msgs_per_subject)
    return displaced
