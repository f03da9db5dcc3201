"""A leader's session with the stream replica on its node, which keeps the backlog true.

While clients want messages, one poll is always outstanding. Soon after they stop, the polls lapse
and what was read ahead is let go, so an idle consumer costs its stream nothing.
"""

from math import inf
from typing import Protocol

from pyroaring import BitMap64

from jetray.consumer import limits
from jetray.consumer.backlog import Backlog
from jetray.consumer.deadlines import Deadlines
from jetray.consumer.groups.lines import Lines
from jetray.consumer.limits import Limits
from jetray.consumer.recall import Recall, Shelf
from jetray.consumer.steps import Rebase, Restore
from jetray.consumer.tenure import Tenure
from jetray.protocol.consumer_api import ConsumerConfig
from jetray.protocol.letters import Address
from jetray.store.messages import Batch
from jetray.stream.bitmaps import pack, unpack
from jetray.stream.feed_letters import (
    Fetch,
    Fetched,
    Follow,
    News,
    Opened,
    Poll,
    Position,
    Terms,
    Unfollow,
)

_NOWHERE = (-1, 0)


class Listener(Protocol):
    def backlog_for(self, config: ConsumerConfig) -> Backlog | Lines:
        """An empty one, for a session that has just opened."""

    def adopt(self, terms: Terms) -> None:
        """A session has caught up, under these terms."""

    def forget(self, gone: BitMap64) -> None: ...

    def doubt(self) -> None:
        """The replica does not know this consumer."""

    def give_way(self) -> None:
        """The replica is not serving, so another node should lead."""


class Source:
    def __init__(self, tenure: Tenure, beside: Address, listener: Listener, given: Limits) -> None:
        self.backlog: Backlog | Lines = Backlog()
        self._position = _NOWHERE  # as far as this session's news is complete
        self.searched = 0  # the backlog has every match up to this sequence
        self.current = False  # caught up, and polling ever since
        self._tenure = tenure
        self._port = tenure.port
        self._beside = beside
        self._listener = listener
        self._limits = given
        self._session = tenure.port.random.getrandbits(48)
        self._terms: Terms | None = None
        self._adopted = False  # caught up once
        self._needed = tenure.state.position
        self._polled: Position | None = None
        self._fetches: dict[int, tuple[Shelf, float]] = {}  # by number, with when each is overdue
        self._deadlines = Deadlines()
        self._asked = 0
        self._appetite = 0
        self._linger_s = inf
        self._retry_s = inf
        self._pause_s = limits.FIRST_RETRY_S
        self._owed_s = inf  # when an answer that should come at once is overdue

    def begin(self) -> None:
        """Start a new session, forgetting all that the last one told."""
        state, now_s = self._tenure.state, self._port.now.mono_s
        self.backlog, self._position, self.current = Backlog(), _NOWHERE, False
        self.searched = 0
        self._session += 1
        self._terms, self._adopted, self._polled = None, False, None
        self._needed = max(self._needed, state.position)
        self._fetches.clear()
        self._deadlines = Deadlines()
        self._retry_s = now_s + self._pause_s
        self._owed_s = min(self._owed_s, now_s + self._limits.patience_s)
        self._port.tell(self._beside, Follow(self._session, state.cursor, pack(state.unfinished)))
        self._poll(0)

    def end(self) -> None:
        self._port.tell(self._beside, Unfollow(self._session))

    def has_reached(self, position: Position) -> bool:
        return self._adopted and self._position >= position

    @property
    def reads_on(self) -> bool:
        """Whether more of the backlog will be read while clients wait, with nothing delivered."""
        return self.backlog.hunger(limits.LEAST_READ_AHEAD, self._limits.read_ahead_bytes) > 0

    def need(self, position: Position) -> None:
        self._needed = max(self._needed, position)

    def receive(self, letter: Opened | News | Fetched) -> None:
        if letter.session != self._session:
            return
        if isinstance(letter, Opened):
            self._open(letter.terms)
        elif self._terms is None:
            return  # the answer to `Follow` was lost
        elif isinstance(letter, News):
            self._hear(letter, self._terms)
        elif letter.number in self._fetches:
            self._lose(BitMap64(letter.gone))
            self._stock(self._fetches.pop(letter.number)[0], letter.batch, letter.deadlines_s)

    def drop_expired(self) -> None:
        """Take the messages that have expired since they were read as gone."""
        if expired := self._deadlines.take_expired(self._port.now.mono_s):
            self._lose(expired)

    def fetch(self, recall: Recall, count: int) -> None:
        if self._adopted and not self.fetching(recall) and (seqs := recall.unread(count)):
            self.ask(recall, seqs)

    def fetching(self, shelf: Shelf) -> bool:
        return any(shelf is other for other, _ in self._fetches.values())

    def ask(self, shelf: Shelf, seqs: list[int]) -> None:
        self._asked += 1
        self._fetches[self._asked] = shelf, self._port.now.mono_s + self._limits.patience_s
        fetch = Fetch(self._session, self._asked, seqs, limits.FETCH_BYTES, shelf.form)
        self._port.tell(self._beside, fetch)

    def flush(self, demand: int) -> None:
        port, now_s = self._port, self._port.now.mono_s
        if demand:
            self._linger_s = inf
            wish = min(max(4 * demand, limits.LEAST_READ_AHEAD), limits.MOST_READ_AHEAD)
            self._appetite = max(self._appetite, wish)
        elif now_s >= self._linger_s:
            self._linger_s, self._appetite = inf, 0
            self.backlog.let_go()
            self._deadlines.forget(self.backlog)
        elif self._appetite:
            self._linger_s = min(self._linger_s, now_s + limits.LINGER_S)
        if now_s >= self._overdue_s:
            self._owed_s = inf
            self._listener.give_way()
            self.begin()
        elif now_s >= self._retry_s:
            self._pause_s = min(2 * self._pause_s, limits.LONGEST_RETRY_S)
            self.begin()
        if self._terms is not None:
            self._keep_up()
        port.wake(min(self._linger_s, self._retry_s, self._overdue_s))

    @property
    def _overdue_s(self) -> float:
        return min([self._owed_s, *(overdue_s for _, overdue_s in self._fetches.values())])

    def _keep_up(self) -> None:
        backlog, appetite = self.backlog, self._appetite
        behind = self._position < self._needed
        poll = (behind and self._polled != self._needed) or (appetite and self._polled is None)
        all_read, hunger = backlog.all_read, 0
        if (poll or not all_read) and not self.fetching(backlog):
            hunger = backlog.hunger(appetite, self._limits.read_ahead_bytes)
        if poll:
            self._poll(limits.FETCH_BYTES if hunger and all_read else 0)
        elif self._polled is None:
            self.current = False
        if hunger and not all_read and self._adopted:
            self.ask(backlog, backlog.unread(hunger))

    def _poll(self, room_bytes: int) -> None:
        floor, prompt = self._tenure.state.oldest_unfinished - 1, not self.current
        self._polled = self._needed
        self._port.tell(self._beside, Poll(self._session, floor, self._needed, prompt, room_bytes))
        if prompt or self._position < self._needed:
            self._owed_s = min(self._owed_s, self._port.now.mono_s + self._limits.patience_s)

    def _open(self, terms: Terms | None) -> None:
        state = self._tenure.state
        if terms is None:
            self._listener.doubt()
            if self._terms is not None:
                self.begin()
        elif terms.epoch > state.position[0]:
            state.position = (terms.epoch, 0)
            if state.starts:
                self._tenure.record(Rebase(terms.epoch_seq))
            self.begin()
        elif terms.resume is not None and not state.starts:
            keyed = bool(terms.config.group_key)
            self._tenure.record(Restore(terms.resume, self._tenure.clock_ns, keyed))
            self.begin()
        else:
            self.backlog = self._listener.backlog_for(terms.config)
            self._terms, self._retry_s, self._pause_s = terms, inf, limits.FIRST_RETRY_S

    def _hear(self, news: News, terms: Terms) -> None:
        state = self._tenure.state
        self._polled, self._position, self._owed_s = None, news.position, inf
        self.searched = news.searched
        if news.added:
            added = unpack(news.added)
            self.backlog.add(added - state.unreleased if state.unreleased else added)
        if news.gone:
            self._lose(unpack(news.gone))
        if news.batch is not None and not self.fetching(self.backlog):
            self._stock(self.backlog, news.batch, news.deadlines_s)
        if news.position >= state.position:
            state.position = news.position
            self.current = True
            if not self._adopted:
                self._adopted = True
                self._listener.adopt(terms)
        if news.more:
            self._poll(0)

    def _stock(self, shelf: Shelf, batch: Batch, deadlines_s: list[float]) -> None:
        """The backlog adds a batch to what it holds. Any other shelf holds only its last one."""
        if shelf is not self.backlog:
            self._deadlines.forget(shelf)
        elif deadlines_s and self.backlog.seqs:
            self._deadlines.forget_below(shelf, self.backlog.seqs.min())
        if deadlines_s:
            self._deadlines.add(shelf, batch.seqs, deadlines_s)
        shelf.stock(batch)

    def _lose(self, gone: BitMap64) -> None:
        if gone:
            self.backlog.discard(gone)
            self._listener.forget(gone - self._tenure.state.replays.seqs)
