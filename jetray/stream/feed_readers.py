"""The sessions of the consumers that follow this replica. None of it is replicated.

A session costs nothing until its consumer polls, and each poll does at most a slice of work. An
expired message is told of as gone, without waiting for its removal.
"""

from collections.abc import Iterator
from itertools import islice
from math import inf

from pyroaring import BitMap64

from jetray.protocol.group_api import is_in_header, key_reader
from jetray.protocol.letters import Address
from jetray.replica.machine import Port
from jetray.store.damage import Damaged
from jetray.store.messages import Batch
from jetray.stream.bitmaps import between, drop_upto, oldest, pack, unpack
from jetray.stream.contents import Contents
from jetray.stream.expiry import Expiry
from jetray.stream.feed_letters import (
    AskReady,
    Fetch,
    Fetched,
    Follow,
    Form,
    News,
    Opened,
    Poll,
    Position,
    Ready,
    Unfollow,
)
from jetray.stream.feed_limits import BODY_MESSAGES, FEW_CONSUMERS, TURN_READERS
from jetray.stream.feed_registry import Member, Registry
from jetray.stream.filters import Filter
from jetray.stream.limits import CLOCK_CHECK_S, EXPIRY_NEWS_GAP_S
from jetray.stream.subject_table import last_kept, union

_NOWHERE = (-1, 0)

# Some matches, and whether more of the search follows.
_Search = Iterator[tuple[BitMap64, bool]]


class _Reader:
    def __init__(self, address: Address, follow: Follow, member: Member, loops: bool) -> None:
        self.address = address
        self.session = follow.session
        self.filters = member.put.config.filters
        self.loops = loops
        self.cursor = follow.cursor
        self.group_key = member.put.config.group_key
        self.policy = member.put.config.deliver_policy
        self.start_seq = member.start_seq
        self.searched = follow.cursor  # the highest sequence that has been looked at
        if not member.put.config.looks_back:
            self.searched = max(follow.cursor, member.start_seq - 1)
        self.told = unpack(follow.held)  # what the consumer takes to be live, and cares about
        self.shrunk = bool(self.told)
        self.position = _NOWHERE  # as far as the search is complete
        self.told_position = _NOWHERE
        self.search: tuple[_Search, Position] | None = None


class Readers:
    def __init__(self, port: Port, contents: Contents, expiry: Expiry, registry: Registry) -> None:
        self._port = port
        self._contents = contents
        self._expiry = expiry
        self._registry = registry
        self._readers: dict[str, _Reader] = {}
        self._polls: dict[str, Poll] = {}
        self._due: dict[str, None] = {}
        self._ahead: dict[str, None] = {}  # their polls name a position that is still to come
        self._removed = BitMap64()
        self._max_age_ns = contents.config.max_age
        self._expired = BitMap64()  # as last noted
        self._expiry_look_s = -inf  # the earliest time to note more

    @property
    def position(self) -> Position:
        return self._registry.epoch, self._port.applied

    def receive(self, sender: Address, letter: Follow | Poll | Fetch | Unfollow | AskReady) -> None:
        reader = self._readers.get(sender.box)
        if isinstance(letter, Follow):
            self._open(sender, letter)
        elif isinstance(letter, AskReady):
            if self._port.whole and self.position >= letter.position:
                self._port.tell(sender, Ready())
        elif reader is None or reader.session != letter.session:
            self._port.tell(sender, Opened(letter.session, None))
        elif isinstance(letter, Poll):
            drop_upto(reader.told, letter.floor)
            self._polls[sender.box] = letter
            self._due[sender.box] = None
        elif isinstance(letter, Fetch):
            self._fetch(reader, letter)
        else:
            self.end(sender.box)

    def end(self, group: str) -> None:
        for table in (self._readers, self._polls, self._due, self._ahead):
            table.pop(group, None)

    def outdated(self) -> list[str]:
        """Those whose dead letters have come to loop, or ceased to, by the stream's new config.

        After a new `max_age` it is all: a message that they passed as expired may count again.
        """
        registry, max_age_ns = self._registry, self._contents.config.max_age
        if max_age_ns != self._max_age_ns:
            self._max_age_ns = max_age_ns
            return list(self._readers)
        return [
            group
            for group, reader in self._readers.items()
            if reader.loops != registry.terms(registry.members[group]).loops
        ]

    def added(self, subjects: list[bytes]) -> None:
        polls = self._polls
        if len(polls) <= FEW_CONSUMERS:
            self._due.update(dict.fromkeys(polls))
        elif len(self._due) < len(polls):
            wanting = self._registry.index.candidates(subjects)
            self._due.update(dict.fromkeys(filter(polls.__contains__, wanting)))

    def removed(self, seqs: BitMap64) -> None:
        if self._readers:
            self._removed |= seqs

    def flush(self) -> None:
        if self._polls:
            self._note_expiries()
        if self._removed:
            self._note_removals()
        if self._ahead:
            self._due |= self._ahead
            self._ahead.clear()
        if not self._due or not (self._port.time_known or self._never_expires()):
            return
        for group in list(islice(self._due, TURN_READERS)):
            del self._due[group]
            self._serve(group)
        if self._due:
            self._port.wake(self._port.now.mono_s)

    def _open(self, sender: Address, follow: Follow) -> None:
        self.end(sender.box)
        self._max_age_ns = self._contents.config.max_age
        member = self._registry.members.get(sender.box)
        if member is None or not self._port.whole:
            self._port.tell(sender, Opened(follow.session, None))
        else:
            terms = self._registry.terms(member)
            self._readers[sender.box] = _Reader(sender, follow, member, terms.loops)
            self._port.tell(sender, Opened(follow.session, terms))

    def _never_expires(self) -> bool:
        return not (self._contents.config.max_age or self._contents.config.allow_msg_ttl)

    def _note_expiries(self) -> None:
        """Tell polling consumers of an expiry as it happens, since they count what is pending."""
        expiry, port = self._expiry, self._port
        if expiry.due_ns() == inf or not port.time_known:
            return
        now_s = port.now.mono_s
        if now_s >= self._expiry_look_s and (expired := expiry.seqs()) is not self._expired:
            self._removed |= expired - self._expired
            self._expired, self._expiry_look_s = expired, now_s + EXPIRY_NEWS_GAP_S
        wait_s = min((expiry.next_ns() - expiry.now_ns()) / 1e9 + 1e-6, CLOCK_CHECK_S)
        if now_s < self._expiry_look_s:
            port.wake(self._expiry_look_s)
        else:
            port.wake(now_s + (wait_s if wait_s > 0 else EXPIRY_NEWS_GAP_S))

    def _note_removals(self) -> None:
        removed, self._removed = self._removed, BitMap64()
        for group, reader in self._readers.items():
            if reader.told.intersect(removed):
                reader.shrunk = True
                if group in self._polls:
                    self._due[group] = None

    def _serve(self, group: str) -> None:
        reader, poll, live = self._readers[group], self._polls[group], self._contents.live
        owed = poll.prompt or reader.told_position < poll.position
        if owed and self.position < poll.position:
            self._ahead[group] = None
            if reader.position == _NOWHERE:
                return
        added, more = self._look(reader)
        gone, expired = BitMap64(), self._expiry.seqs()
        if expired:
            added -= expired
        if reader.shrunk or reader.told.intersect(expired):
            reader.shrunk, gone = False, (reader.told - live) | (reader.told & expired)
            reader.told -= gone
        if not (added or gone or more or (owed and reader.position >= poll.position)):
            return
        reader.told |= added
        reader.told_position = reader.position
        del self._polls[group]
        self._ahead.pop(group, None)
        batch, deadlines_s = None, []
        if added and poll.room_bytes:
            seqs, keyed = list(islice(added, BODY_MESSAGES)), reader.group_key
            batch = self._read(reader, seqs, poll.room_bytes, "keys" if keyed else "bodies")
            if batch is not None and not keyed:
                deadlines_s = self._expiry.deadlines_s(batch)
        searched = 0 if reader.search else reader.searched
        changes = pack(added), pack(gone)
        news = News(reader.session, reader.position, searched, more, *changes, batch, deadlines_s)
        self._port.tell(reader.address, news)

    def _look(self, reader: _Reader) -> tuple[BitMap64, bool]:
        last_seq = self._contents.last_seq
        if reader.search is None:
            if reader.searched >= last_seq:
                reader.position = self.position
                return BitMap64(), False
            reader.search = self._search(reader, reader.searched, last_seq), self.position
            reader.searched = last_seq
        search, position = reader.search
        added, more = next(search)
        if not more:
            reader.search, reader.position = None, position
        return added & self._contents.live, more or position < self.position

    def _search(self, reader: _Reader, low: int, high: int) -> _Search:
        contents, filters = self._contents, reader.filters
        found = BitMap64()
        if low < reader.start_seq - 1:
            for _ in self._find_last(reader, found):
                yield BitMap64(), True
            drop_upto(found, low)
            low = reader.start_seq - 1
        span = between(contents.live, low, high)
        unfiltered = not filters or b">" in filters
        if unfiltered or len(span) <= contents.slice_size or not contents.is_broad(filters):
            yield found | contents.select(filters, span), False
            return
        if len(span) <= len(contents.table):
            while span:
                part = oldest(span, contents.slice_size)
                span -= part
                found |= contents.select(filters, part)
                yield BitMap64(), True
        else:
            for text in filters:
                for matches, _ in contents.table.scan(Filter(text), contents.slice_size):
                    found |= union(matches) & span
                    yield BitMap64(), True
        yield found, False

    def _find_last(self, reader: _Reader, found: BitMap64) -> Iterator[None]:
        """Gather the last messages as of the consumer's creation, pausing after each slice."""
        contents, bound = self._contents, reader.start_seq - 1
        if not reader.filters and reader.policy == "last":
            found.add(last_kept(contents.live, bound, contents.expired()))
            return
        for text in reader.filters or [b">"]:
            for matches, more in contents.table.scan(Filter(text), contents.slice_size):
                expired = contents.expired()
                found.update([last_kept(seqs, bound, expired) for _, seqs in matches])
                if more:
                    yield
        if found and reader.policy == "last":
            drop_upto(found, found.max() - 1)

    def _fetch(self, reader: _Reader, fetch: Fetch) -> None:
        seqs, wanted = fetch.seqs, self._contents.live
        if fetch.form == "keys" and reader.filters and seqs and seqs[0] <= reader.cursor:
            # The group may have skipped these under other filters.
            wanted = self._contents.select(reader.filters, BitMap64(seqs))
            seqs = list(wanted)
        if expired := self._expiry.seqs():
            wanted = (BitMap64(seqs) & wanted) - expired
            seqs = list(filter(wanted.__contains__, seqs))
        batch = self._read(reader, seqs, fetch.room_bytes, fetch.form)
        if batch is not None:
            whole = len(batch.seqs) == len(fetch.seqs)
            gone = [] if whole else list(BitMap64(fetch.seqs) - wanted)
            deadlines_s = self._expiry.deadlines_s(batch) if fetch.form == "bodies" else []
            fetched = Fetched(reader.session, fetch.number, batch, gone, deadlines_s)
            self._port.tell(reader.address, fetched)

    def _read(self, reader: _Reader, seqs: list[int], room_bytes: int, form: Form) -> Batch | None:
        """None if they are damaged. The consumer's patience then runs out, and it moves."""
        messages = self._contents.messages
        if form == "times":
            live = BitMap64(seqs) & messages.live
            return Batch(list(live), messages.times(live), [], [], [])
        if form == "keys" and not is_in_header(reader.group_key):
            facts = messages.facts(BitMap64(seqs))
            return Batch(facts.seqs, [], key_reader(reader.group_key)(facts.subjects), [], [])
        try:
            batch = messages.read(seqs, room_bytes)
        except Damaged:
            return None
        if form == "keys":
            return Batch(batch.seqs, [], key_reader(reader.group_key)(batch.headers), [], [])
        return batch
