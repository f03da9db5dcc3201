"""A leader's answers to the streams that source or mirror its own: only what has applied."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from pyroaring import BitMap64
from xxhash import xxh32_hexdigest

from jetray.protocol import errors
from jetray.protocol.errors import ApiError
from jetray.protocol.letters import Address
from jetray.protocol.stream_api import Predecessor
from jetray.replica.machine import Port
from jetray.store.damage import Damaged
from jetray.stream.copy_letters import Copies, CopyAsk, CopyEnd, CopyEnded, CopyRefused
from jetray.stream.entries import Place
from jetray.stream.feed import Feed
from jetray.stream.limits import COPY_SLICES, COPY_WAIT_S
from jetray.stream.state import State


class Origin:
    def __init__(self, port: Port, state: State, feed: Feed) -> None:
        self._port = port
        self._state = state
        self._contents = state.contents
        self._feed = feed
        self._waiting: dict[tuple[Address, str], tuple[CopyAsk, float]] = {}
        self._seen = 0  # the index at which those were last looked at

    def receive(self, sender: Address, letter: CopyAsk | CopyEnd) -> None:
        if isinstance(letter, CopyEnd):
            self._end(sender, letter)
        else:
            until_s = self._port.now.mono_s + COPY_WAIT_S * letter.patient
            self._serve(sender, letter, until_s)

    def flush(self) -> None:
        if not self._waiting:
            return
        port, news = self._port, self._seen != self._port.applied
        self._seen = port.applied
        for (sender, _), (ask, until_s) in list(self._waiting.items()):
            if news or until_s <= port.now.mono_s:
                self._serve(sender, ask, until_s)
            else:
                port.wake(until_s)

    def resign(self) -> None:
        for sender, key in self._waiting:
            self._port.tell(sender, CopyRefused(key, None))

    def _end(self, sender: Address, end: CopyEnd) -> None:
        """Delete a removed source's consumer, and from a WorkQueue what it has copied."""
        name, retention = end.holder.name, self._contents.config.retention
        self._waiting = {
            key: held for key, held in self._waiting.items() if held[0].holder != end.holder
        }
        if name in self._feed.writer.puts:
            if retention == "interest" and end.replaced:
                return
            own = Place(0, self._identity, self._feed.registry.epoch)
            if retention == "workqueue" and end.stored and end.stored.same_stream(own):
                self._feed.holds.release(name, end.stored.seq)
            self._feed.holds.let_go(name)
        if end.key:
            self._port.read(partial(self._port.tell, sender, CopyEnded(end.key)))

    @property
    def _identity(self) -> str:
        return _identity_of(self._contents.spec.created_ns)

    def _serve(self, sender: Address, ask: CopyAsk, until_s: float) -> None:
        self._waiting.pop((sender, ask.key), None)
        port = self._port
        try:
            copies = self._copies(ask, until_s <= port.now.mono_s)
        except ApiError as error:
            port.tell(sender, CopyRefused(ask.key, error.body))
            return
        if copies is not None:
            port.tell(sender, copies)
        elif until_s > port.now.mono_s:
            self._waiting[sender, ask.key] = ask, until_s
            port.wake(until_s)
        else:
            port.tell(sender, CopyRefused(ask.key, None))

    def _copies(self, ask: CopyAsk, now: bool) -> Copies | None:
        contents = self._contents
        if self._feed.registry.epoch != self._port.epoch:
            return None
        start = self._start(ask)
        if ask.place and _precedes(start, ask.place):
            raise errors.STREAM_GENERAL(f"stream {contents.config.name} has no current leader")
        if contents.config.retention != "limits" and not self._hold(ask, start):
            return None
        unmoved = ask.place and ask.place.seq == start.seq and ask.place.same_stream(start)
        if start.seq >= contents.last_seq and unmoved and not now:
            return None
        live = contents.unexpired()
        rest = live.iter_equal_or_larger(start.seq + 1)
        most = contents.slice_size * (1 if contents.is_broad(ask.filters) else COPY_SLICES)
        window = list(islice(rest, most if ask.room_bytes else 0))
        seqs = list(contents.select(ask.filters, BitMap64(window))) if ask.filters else window
        try:
            batch = contents.messages.read(seqs, ask.room_bytes)
        except Damaged:
            raise errors.STREAM_GENERAL("messages are damaged, and are being repaired") from None
        upto = batch.seqs[-1] if len(batch.seqs) < len(seqs) else max([start.seq, *window[-1:]])
        lag = len(live) - live.rank(upto)
        if not lag:
            upto = max(upto, contents.last_seq)
        return Copies(ask.key, ask.place, start, upto, lag, batch)

    def _start(self, ask: CopyAsk) -> Place:
        contents, registry, place = self._contents, self._feed.registry, ask.place
        identity = self._identity
        if place is None:
            seq = max(ask.start_seq - 1, 0)
            if not ask.start_seq and ask.start_ns is not None:
                seq = (contents.messages.seq_at_time(ask.start_ns) or contents.last_seq + 1) - 1
        elif not place.identity:  # the copier has been restored from a backup
            seq = place.seq if place.seq <= contents.last_seq else 0
        elif place.identity != identity:
            seq = _agreed_seq(place, contents.spec.predecessors)
        else:
            seq = place.seq if place.epoch == registry.epoch else min(place.seq, registry.epoch_seq)
        return Place(seq, identity, registry.epoch, self._state.born)

    def _hold(self, ask: CopyAsk, start: Place) -> bool:
        """A consumer stands for the copier, and is done with what the copier has committed."""
        if self._contents.config.retention == "workqueue" and (ask.start_seq or ask.start_ns):
            raise errors.WORKQUEUE_NEEDS_DELIVER_ALL()
        config = {
            "durable_name": ask.holder.name,
            "ack_policy": "explicit",
            "filter_subjects": [text.decode() for text in ask.filters],
            "metadata": ask.holder.metadata,
        }
        if not self._feed.holds.hold(ask.holder.name, config):
            return False
        stored = ask.stored
        if stored and stored.same_stream(start):
            self._feed.holds.release(ask.holder.name, stored.seq)
        return True


def _identity_of(created_ns: int) -> str:
    return xxh32_hexdigest(b"%d" % created_ns)


def _agreed_seq(place: Place, predecessors: Sequence[Predecessor]) -> int:
    """Where a copier of an earlier stream goes on: at 0, unless this one was restored from that."""
    for count, earlier in enumerate(predecessors):
        if place.identity == _identity_of(earlier.created_ns) and place.epoch >= earlier.epoch:
            return min(place.seq, *(each.last_seq for each in predecessors[count:]))
    return 0


def _precedes(own: Place, asked: Place) -> bool:
    """Whether the copier has read from a successor of this leader, and must not be sent back.

    A replica that was cut off may lead on, after its stream was deleted or began a new epoch.
    """
    return own.epoch < asked.epoch if own.identity == asked.identity else own.born < asked.born
