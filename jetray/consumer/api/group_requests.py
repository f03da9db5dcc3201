"""A group's answers to `$JETRAY.GROUP.>`."""

from functools import partial
from urllib.parse import unquote_to_bytes

from msgspec import to_builtins

from jetray.consumer.api import group_views
from jetray.consumer.api.requests import Fields, Handler
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.pull import PullSink
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.groups.ack_handler import GroupAckHandler
from jetray.consumer.groups.key_queues import Key
from jetray.protocol.api import group_api
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.group_api import EvictRequest, KeyInfo, KeyRequest, KeysPage, KeysRequest
from jetray.wire.batch import StoredBatch
from jetray.wire.consumer_feed import BatchForm


class _Times:
    form: BatchForm = "times"

    def __init__(self) -> None:
        self.by_seq: dict[int, int] = {}

    def on_fetched(self, batch: StoredBatch) -> None:
        self.by_seq = dict(zip(batch.seqs, batch.times, strict=True))


class GroupRequests:
    def __init__(
        self,
        context: LeaderContext,
        session: StreamSession,
        ack_handler: GroupAckHandler,
        sink: PullSink,
    ) -> None:
        self._context = context
        self._session = session
        self._ack_handler = ack_handler
        self._sink = sink
        self.actions: dict[str, Handler] = {
            "GROUP.INFO": partial(self._once_indexed, self._info, None),
            "GROUP.KEYS": partial(self._once_indexed, self._keys, None),
            "GROUP.EVICT": self._evict,
            "GROUP.RELEASE": partial(self._unpark, False),
            "GROUP.SKIP": partial(self._unpark, True),
        }

    def _once_indexed(self, handler: Handler, upto: int | None, body: bytes) -> Fields | Handler:
        """Wait for the keys of the messages that were there when the request came."""
        queues = self._ack_handler.queues
        upto = self._session.searched_seq if upto is None else upto
        if queues.all_fetched or queues.indexed_seq >= upto:
            self._ack_handler.expire()
            return handler(body)
        return partial(self._once_indexed, handler, upto)

    def _info(self, body: bytes) -> Fields:
        info = group_views.group_info(self._context, self._ack_handler.queues, self._sink.waiting)
        return dict(to_builtins(info))

    def _keys(self, body: bytes) -> Fields | Handler:
        request, queues = decode_request(body, KeysRequest), self._ack_handler.queues
        keys: list[Key] = [unquote_to_bytes(request.key)]
        if not request.key:
            offset = min(request.offset, group_views.key_count(queues))
            keys = list(group_views.keys_in_order(self._context, queues, offset, request.limit))
        problem = self._ack_handler.dead_letters.problem
        infos = [group_views.key_info(self._context, queues, key, problem) for key in keys]
        found: list[KeyInfo] = list(filter(None, infos))
        times = _Times()
        if found:
            self._session.fetch(times, [info.sequence for info in found])
        page = KeysPage(len(found) if request.key else group_views.key_count(queues), found)
        return self._with_ages(page, times, body)

    def _with_ages(self, page: KeysPage, times: _Times, body: bytes) -> Fields | Handler:
        if self._session.is_fetching(times):
            return partial(self._with_ages, page, times)
        for info in page.keys:
            if info.sequence in times.by_seq:
                info.age_ns = max(
                    self._context.replica.now.wall_ns - times.by_seq[info.sequence], 0
                )
        return dict(to_builtins(page))

    def _evict(self, body: bytes) -> Fields:
        member = decode_request(body, EvictRequest).member
        self._sink.cancel_member_pulls(member)
        return {"released": self._ack_handler.evict(member)}

    def _unpark(self, skip: bool, body: bytes) -> Fields:
        request = decode_request(body, KeyRequest)
        line = self._ack_handler.queues.busy_keys.get(
            unquote_to_bytes(request.key) or request.sequence, []
        )
        seq = next(filter(self._context.state.group.parked.__contains__, line), None)
        if seq is None and not request.key:
            raise group_api.MESSAGE_NOT_PARKED(f"sequence {request.sequence}")
        if seq is None:
            raise group_api.KEY_NOT_PARKED(request.key)
        if request.sequence not in (0, seq):
            raise group_api.PARKED_ELSEWHERE(str(seq))
        self._ack_handler.unpark(seq, skip)
        return {"sequence": seq}
