"""Lists a group's values in pages that all show one moment.

A listing pins a view of the store's committed records, and its cursor is a place in that view. So
commits go on meanwhile, and no key is missed or shown twice.
"""

from itertools import islice
from urllib.parse import unquote_to_bytes

from msgspec import Struct

from jetray.consumer import limits
from jetray.consumer.context import LeaderContext
from jetray.consumer.state import records
from jetray.consumer.state.records import Value
from jetray.protocol.api import state_api
from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.group_api import quote_key
from jetray.protocol.api.state_api import KeyValue, ValuesPage, ValuesRequest
from jetray.store.errors import Damaged
from jetray.store.messages.live import LiveMessages


class _Listing(Struct):
    view: LiveMessages
    total: int
    began_ns: int  # on the consumer's clock
    idle_s: float = 0.0  # when it ends, unless another page is asked for


class ValueListings:
    """Keeps the open listings of one leader."""

    def __init__(self, context: LeaderContext) -> None:
        self._context = context
        self._open: dict[str, _Listing] = {}

    def page(self, request: ValuesRequest) -> ValuesPage:
        name, _, place = request.cursor.partition(".")
        if not request.cursor:
            name, place = self._begin(), "0"
        listing = self._open.get(name)
        if listing is None or not (place.isascii() and place.isdigit() and len(place) < 19):
            raise state_api.CURSOR_EXPIRED()
        if request.close:
            self._end(name)
            return ValuesPage(listing.total, [], "")
        listing.idle_s = self._context.now_s + limits.LISTING_IDLE_S
        try:
            values, next_seq = self._read(listing, int(place), request)
        except Damaged as error:
            if not request.cursor:
                self._end(name)
            raise state_api.VALUE_UNREADABLE(error) from None
        if not next_seq:
            self._end(name)
        return ValuesPage(listing.total, values, f"{name}.{next_seq}" if next_seq else "")

    def flush(self) -> None:
        """End the listings that have been idle for too long."""
        for name, listing in list(self._open.items()):
            if self._context.now_s >= listing.idle_s:
                self._end(name)
            else:
                self._context.replica.schedule_tick(listing.idle_s)

    def close(self) -> None:
        for name in list(self._open):
            self._end(name)

    def _begin(self) -> str:
        context, messages = self._context, self._context.replica.messages
        if len(self._open) >= limits.MAX_LISTINGS:
            raise state_api.TOO_MANY_LISTINGS(limits.MAX_LISTINGS)
        seqs = messages.live.copy()
        for target in context.committed.keyed.targets.values():
            seqs -= target.seqs
        name = f"{context.replica.random.getrandbits(64):016x}"
        total = context.record_store.value_count
        self._open[name] = _Listing(messages.pin(seqs), total, context.clock_ns)
        return name

    def _end(self, name: str) -> None:
        self._open.pop(name).view.close()

    def _read(
        self, listing: _Listing, from_seq: int, request: ValuesRequest
    ) -> tuple[list[KeyValue], int]:
        """Return a page's values, and the sequence that the next page starts at, or 0."""
        live, prefix = listing.view.live, unquote_to_bytes(request.prefix)
        most = state_api.VALUES_PAGE if prefix else request.limit
        seqs = list(islice(live.iter_equal_or_larger(from_seq), most))
        batch = listing.view.read(seqs, limits.LISTING_PAGE_BYTES)
        values: list[KeyValue] = []
        for seq, subject, header, payload in zip(
            batch.seqs, batch.subjects, batch.headers, batch.payloads, strict=True
        ):
            if len(values) == request.limit:
                return values, seq
            if subject[0] != records.VALUE_MARK:
                continue  # an output that a forced recovery has left in no queue
            key, value = records.decode_value(header, payload)
            if key.startswith(prefix) and not 0 < value.expiry_ns <= listing.began_ns:
                values.append(key_value(self._context, key, value, request.keys_only))
        has_more = batch.seqs and batch.seqs[-1] < live.max()
        return values, batch.seqs[-1] + 1 if has_more else 0


def key_value(context: LeaderContext, key: bytes, value: Value, keys_only: bool) -> KeyValue:
    """Describe a value, with its times on the wall clock."""
    offset_ns = context.state.clock_offset_ns
    updated = format_time(value.updated_ns - offset_ns)
    expires = format_time(value.expiry_ns - offset_ns) if value.expiry_ns else ""
    data = None if keys_only else value.data
    return KeyValue(quote_key(key).decode(), len(value.data), updated, data, expires)
