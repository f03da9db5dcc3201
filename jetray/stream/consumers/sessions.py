"""The sessions of the consumers that read from this replica. None of it is replicated.

A session costs nothing until its consumer polls, and each poll does at most a slice of work. An
expired message is reported as removed, without waiting for its removal.
"""

from itertools import islice
from math import inf

from jetray.protocol.api.group_api import is_in_header, key_reader
from jetray.roaring import BitMap64
from jetray.store.errors import Damaged
from jetray.stream.consumers.fan_out import FanOut
from jetray.stream.context import StreamContext
from jetray.stream.limits import (
    BODY_MESSAGES,
    CLOCK_CHECK_S,
    EXPIRY_NOTICE_GAP_S,
    FEW_CONSUMERS,
    OPEN_POLL_BYTES,
    POLL_RESULTS,
    POLLED_MESSAGE_BYTES,
    TURN_SESSIONS,
    TURN_WATCHER_MESSAGES,
)
from jetray.stream.state.contents import Steps, total_size
from jetray.stream.state.search import last_per_subject
from jetray.stream.state.subjects.filters import any_of
from jetray.stream.state.subjects.seq_lists import last_kept
from jetray.stream.state.ttl import NO_DEADLINE_NS
from jetray.wire import consumer_feed as feed
from jetray.wire.batch import StoredBatch
from jetray.wire.bitmaps import above, between, drop_upto, pack, unpack
from jetray.wire.consumer_feed import BatchForm, Fetch, LogPosition, OpenSession, Poll
from jetray.wire.envelope import Address
from jetray.wire.watchers import Watcher

_NOWHERE = (-1, 0)


class _Session:
    """What one consumer has been sent, and how far its search for matches has come."""

    def __init__(
        self, address: Address, request: OpenSession, definition: feed.ConsumerDefinition
    ) -> None:
        config = definition.config
        self.address, self.id, self.cursor = address, request.session, request.cursor
        self.filters, self.group_key = tuple(config.filters), config.group_key
        self.definition = definition
        self.searched = request.cursor  # the highest sequence that has been looked at
        if not config.starts_with_last:
            self.searched = max(request.cursor, definition.start_seq - 1)
        self.reported = unpack(request.tracked)  # what the consumer tracks, and takes to be live
        self.maybe_removed = self.reported.copy()  # those of them that may have gone since
        self.position = _NOWHERE  # as far as the search is complete
        self.reported_position = _NOWHERE
        self.results_left = 0  # for its poll
        self.results = 0  # that it has been sent
        self.watcher: Watcher | None = None  # the consumer itself, if it is in this actor
        self.search: tuple[Steps[BitMap64], LogPosition] | None = None


class ConsumerSessions:
    """Answers the polls and fetches of each consumer that has a session with this replica."""

    def __init__(self, stream: StreamContext) -> None:
        self._stream, self._replica, self._contents = stream, stream.replica, stream.contents
        self._expiry, self._registry = stream.expiry, stream.registry
        self._sessions: dict[str, _Session] = {}  # by the consumer's Raft group
        self._polls: dict[str, Poll] = {}  # waiting for an answer
        self._due: dict[str, None] = {}  # their polls may have an answer now
        self._ahead: dict[str, None] = {}  # their polls name a position that is still to come
        self._removed = BitMap64()  # since the last flush
        self._max_age_ns = stream.contents.config.max_age
        self._expired = BitMap64()  # as last collected
        self._next_expiry_check_s = -inf

    @property
    def any_open(self) -> bool:
        return bool(self._sessions)

    @property
    def any_due(self) -> bool:
        """Whether a poll is about to be answered, and so to read the newest messages."""
        return bool(self._due)

    def receive(self, sender: Address, request: feed.SessionRequest) -> None:
        session = self._sessions.get(sender.mailbox)
        if isinstance(request, OpenSession):
            self._open(sender, request)
        elif isinstance(request, feed.CheckReady):
            if self._replica.log_intact and self._stream.position >= request.position:
                self._replica.send_to_machine(sender, feed.ReplicaReady())
        elif session is None or session.id != request.session:
            self._replica.send_to_machine(sender, feed.SessionOpened(request.session, None))
        elif isinstance(request, Poll):
            drop_upto(session.reported, request.floor)
            self._polls[sender.mailbox], session.results_left = request, POLL_RESULTS
            self._due[sender.mailbox] = None
        elif isinstance(request, Fetch):
            self._fetch(session, request)
        else:
            self.end(sender.mailbox)

    def on_acked(self, raft_group: str, removal: feed.RemoveAcked) -> None:
        """Stop tracking messages whose removal the consumer itself has asked for."""
        session = self._sessions.get(raft_group)
        if session is not None and removal.epoch == session.definition.epoch:
            session.reported -= unpack(removal.seqs)

    def end(self, raft_group: str) -> None:
        for table in (self._sessions, self._polls, self._due, self._ahead):
            table.pop(raft_group, None)

    def outdated(self) -> list[str]:
        """Return the consumers whose sessions the stream's new config makes stale.

        These are the ones whose dead letters now loop, or no longer do, and those that wait for a
        restore to end. After a new `max_age` it is all of them, since a message that was reported
        as expired may count again.
        """
        current, max_age_ns = self._registry.definition, self._contents.config.max_age
        if max_age_ns != self._max_age_ns:
            self._max_age_ns = max_age_ns
            return list(self._sessions)
        return [
            raft_group
            for raft_group, session in self._sessions.items()
            if session.definition.dead_letters_loop != current(raft_group).dead_letters_loop
            or session.definition.staged
        ]

    def on_added(self, subjects: list[bytes]) -> None:
        """Mark the waiting polls that new messages on these subjects may answer."""
        if not (polls := self._polls):
            return
        if len(polls) <= FEW_CONSUMERS:
            self._due.update(dict.fromkeys(polls))
        elif len(self._due) < len(polls):
            wanting = self._registry.index.candidates(subjects)
            self._due.update(dict.fromkeys(filter(polls.__contains__, wanting)))

    def on_removed(self, seqs: BitMap64) -> None:
        if self._sessions:
            self._removed |= seqs

    def flush(self) -> None:
        if self._polls:
            self._collect_expiries()
        if self._removed:
            self._flag_removals()
        if self._ahead:
            self._due |= self._ahead
            self._ahead.clear()
        if not self._due or not (self._replica.time_known or self._never_expires()):
            return
        self._answer_due_polls()
        if self._due:
            self._replica.schedule_tick(self._replica.now.mono_s)

    def _open(self, sender: Address, request: OpenSession) -> None:
        self.end(sender.mailbox)
        self._max_age_ns, definition = self._contents.config.max_age, None
        if sender.mailbox in self._registry.consumers and self._replica.log_intact:
            definition = self._registry.definition(sender.mailbox)
            session = self._sessions[sender.mailbox] = _Session(sender, request, definition)
            child = self._replica.child_machine(sender.mailbox)
            if definition.config.deliver_subject and isinstance(child, Watcher):
                session.watcher = child
        self._replica.send_to_machine(sender, feed.SessionOpened(request.session, definition))

    def _never_expires(self) -> bool:
        return not (self._contents.config.max_age or self._contents.config.allow_msg_ttl)

    def _collect_expiries(self) -> None:
        """Report newly expired messages soon, since consumers count what is pending."""
        expiry, replica = self._expiry, self._replica
        if expiry.due_ns() == NO_DEADLINE_NS or not replica.time_known:
            return
        now_s = replica.now.mono_s
        if now_s >= self._next_expiry_check_s and (expired := expiry.seqs()) is not self._expired:
            self._removed |= expired - self._expired
            self._expired, self._next_expiry_check_s = expired, now_s + EXPIRY_NOTICE_GAP_S
        wait_s = min((expiry.next_ns() - expiry.now_ns()) / 1e9 + 1e-6, CLOCK_CHECK_S)
        if now_s < self._next_expiry_check_s:
            replica.schedule_tick(self._next_expiry_check_s)
        else:
            replica.schedule_tick(now_s + (wait_s if wait_s > 0 else EXPIRY_NOTICE_GAP_S))

    def _flag_removals(self) -> None:
        removed, self._removed = self._removed, BitMap64()
        for raft_group, session in self._sessions.items():
            if session.reported.intersect(removed):
                session.maybe_removed |= removed & session.reported
                if raft_group in self._polls:
                    self._due[raft_group] = None

    def _answer_due_polls(self) -> None:
        """Answer as many polls as fit one loop turn. Idle watchers get their messages directly."""
        fan_out: FanOut | None = None
        answered = 0
        for raft_group in list(islice(self._due, TURN_SESSIONS + TURN_WATCHER_MESSAGES)):
            if answered >= TURN_SESSIONS or (fan_out is not None and fan_out.is_full):
                break
            del self._due[raft_group]
            session = self._sessions[raft_group]
            if session.watcher is not None:
                fan_out = fan_out or FanOut(self._stream)
                if self._deliver_directly(session, session.watcher, fan_out):
                    continue
            answered += 1
            self._answer_poll(raft_group)
        if fan_out is not None:
            fan_out.send()

    def _deliver_directly(self, session: _Session, watcher: Watcher, fan_out: FanOut) -> bool:
        """Offer a watcher its new messages, if nothing else is owed to its poll, which stays."""
        poll, searched = self._polls[session.address.mailbox], session.searched
        if poll.no_wait or session.reported_position < poll.position or session.search is not None:
            return False
        if not fan_out.offer(watcher, session.id, session.results, session.filters, searched):
            return False
        session.searched = self._contents.last_seq
        session.position = session.reported_position = self._stream.position
        if session.reported:  # the watcher has nothing left to deliver, and awaits no ack
            session.reported.clear()
            session.maybe_removed.clear()
        return True

    def _answer_poll(self, raft_group: str) -> None:
        """Answer a consumer's poll if there is anything to report, or else leave it waiting."""
        session, poll = self._sessions[raft_group], self._polls[raft_group]
        owed = poll.no_wait or session.reported_position < poll.position
        if owed and self._stream.position < poll.position:
            self._ahead[raft_group] = None
            if session.position == _NOWHERE:
                return
        added, more = self._next_matches(session)
        removed, expired = BitMap64(), self._expiry.seqs()
        if expired:
            added -= expired
        if session.maybe_removed or session.reported.intersect(expired):
            removed = (session.maybe_removed - self._contents.live) & session.reported
            removed |= session.reported & expired
            session.maybe_removed.clear()
            session.reported -= removed
        if not (added or removed or more or (owed and session.position >= poll.position)):
            return
        session.reported |= added
        session.reported_position = session.position
        self._ahead.pop(raft_group, None)
        batch, deadlines_s = None, []
        if added and poll.max_bytes:
            seqs, keyed = list(islice(added, BODY_MESSAGES)), session.group_key
            batch = self._read(session, seqs, poll.max_bytes, "keys" if keyed else "bodies")
            if batch is not None and not keyed:
                deadlines_s = self._expiry.deadlines_s(batch)
        searched = 0 if session.search else session.searched
        session.results_left -= 1
        session.results += 1
        has_room = not added or _charge(poll, len(added), batch)
        stays = has_room and session.results_left > 0 and not (owed or more)
        if not stays:
            del self._polls[raft_group]
        changes = pack(added), pack(removed), batch, deadlines_s
        result = feed.PollResult(session.id, session.position, searched, more, *changes, stays)
        self._replica.send_to_machine(session.address, result)

    def _next_matches(self, session: _Session) -> tuple[BitMap64, bool]:
        """Take a step of the session's search. Return the matches, and whether more may follow."""
        last_seq = self._contents.last_seq
        if session.search is None:
            if session.searched >= last_seq:
                session.position = self._stream.position
                return BitMap64(), False
            if not session.filters and session.searched >= session.definition.start_seq - 1:
                added = between(self._contents.live, session.searched, last_seq)
                session.searched, session.position = last_seq, self._stream.position
                return added, False
            session.search = (
                self._search(session, session.searched, last_seq),
                self._stream.position,
            )
            session.searched = last_seq
        search, position = session.search
        try:
            next(search)
        except StopIteration as done:
            session.search, session.position = None, position
            found: BitMap64 = done.value
            return found & self._contents.live, position < self._stream.position
        return BitMap64(), True

    def _search(self, session: _Session, low: int, high: int) -> Steps[BitMap64]:
        """Return the session's matches above `low`, up to `high`."""
        contents, filters, found = self._contents, session.filters, BitMap64()
        if low < (bound := session.definition.start_seq - 1):
            found, low = above((yield from self._find_last(session, bound)), low), bound
        span = between(contents.live, low, high)
        return found | (yield from contents.find(any_of(*filters), span))

    def _find_last(self, session: _Session, bound: int) -> Steps[BitMap64]:
        """Return the last messages as of the consumer's creation."""
        contents = self._contents
        only_last = session.definition.config.deliver_policy == "last"
        if only_last and not session.filters:
            return BitMap64([last_kept(contents.live, bound, contents.expired())])
        found = yield from last_per_subject(contents, session.filters, bound)
        return BitMap64([found.max()]) if found and only_last else found

    def _fetch(self, session: _Session, fetch: Fetch) -> None:
        seqs, wanted = fetch.seqs, self._contents.live
        if fetch.form == "keys" and session.filters and seqs and seqs[0] <= session.cursor:
            # The message group may have skipped these under other filters.
            wanted = self._contents.select(session.filters, BitMap64(seqs))
            seqs = list(wanted)
        if expired := self._expiry.seqs():
            wanted = (BitMap64(seqs) & wanted) - expired
            seqs = list(filter(wanted.__contains__, seqs))
        batch = self._read(session, seqs, fetch.max_bytes, fetch.form)
        if batch is not None:
            whole = len(batch.seqs) == len(fetch.seqs)
            removed = [] if whole else list(BitMap64(fetch.seqs) - wanted)
            deadlines_s = self._expiry.deadlines_s(batch) if fetch.form == "bodies" else []
            fetched = feed.FetchResult(session.id, fetch.request_id, batch, removed, deadlines_s)
            self._replica.send_to_machine(session.address, fetched)

    def _read(
        self, session: _Session, seqs: list[int], max_bytes: int, form: BatchForm
    ) -> StoredBatch | None:
        """Read messages in the given form, or return None if they are damaged.

        The consumer then times out, and its leadership moves to another replica.
        """
        messages = self._contents.messages
        if form == "times":
            live = BitMap64(seqs) & messages.live
            return StoredBatch(list(live), messages.times(live), [], [], [])
        if form == "keys" and not is_in_header(session.group_key):
            meta = messages.meta(BitMap64(seqs))
            return StoredBatch(meta.seqs, [], key_reader(session.group_key)(meta.subjects), [], [])
        try:
            batch = messages.read(seqs, max_bytes)
        except Damaged:
            return None
        if form == "keys":
            return StoredBatch(batch.seqs, [], key_reader(session.group_key)(batch.headers), [], [])
        return batch


def _charge(poll: Poll, count: int, batch: StoredBatch | None) -> bool:
    """Take a batch from the poll's room. True if it has all `count` messages, and room is left."""
    if batch is None or len(batch.seqs) < count:
        return False
    size_bytes = total_size(batch.subjects) + total_size(batch.headers) + total_size(batch.payloads)
    poll.max_bytes -= size_bytes + count * POLLED_MESSAGE_BYTES
    return poll.max_bytes >= OPEN_POLL_BYTES
