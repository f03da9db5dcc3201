"""The `$JETRAY.GROUP.>` calls that a message group's leader answers.

`INFO` and `KEYS` are answered only once the key of every message that the consumer has found is
known. `RELEASE` and `SKIP` act only on a parked message.
"""

from dataclasses import dataclass
from functools import partial
from urllib.parse import unquote_to_bytes

from jetray.consumer.api import group_views
from jetray.consumer.api.calls import Continuation
from jetray.consumer.context import LeaderContext
from jetray.consumer.delivery.pull import PullSink
from jetray.consumer.feed.session import StreamSession
from jetray.consumer.groups.ack_handler import GroupAckHandler
from jetray.consumer.state.group_state import Key
from jetray.protocol.api import group_api
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.group_api import EvictRequest, KeyInfo, KeyRequest, KeysPage, KeysRequest
from jetray.wire.api_call import ApiCall, Fields, Result, Retry
from jetray.wire.api_effects import reads_stream
from jetray.wire.batch import StoredBatch
from jetray.wire.consumer_feed import BatchForm
from jetray.wire.gateway import ApiRequest


class _Times:
    """Receives the times of the messages that are fetched for a page of keys."""

    form: BatchForm = "times"

    def __init__(self) -> None:
        self.by_seq: dict[int, int] = {}

    def on_fetched(self, batch: StoredBatch) -> None:
        self.by_seq = dict(zip(batch.seqs, batch.times, strict=True))


@dataclass
class GroupCalls:
    """The handlers of the calls about a message group's keys and members."""

    context: LeaderContext
    session: StreamSession
    ack_handler: GroupAckHandler
    sink: PullSink

    @ApiCall("$JETRAY.GROUP.INFO.<stream>.<consumer>", reads_stream, Retry.READ_ONLY)
    def info(self, request: ApiRequest) -> Result | Continuation:
        return self._once_indexed(self.session.searched_seq, self._info)

    @ApiCall("$JETRAY.GROUP.KEYS.<stream>.<consumer>", reads_stream, Retry.READ_ONLY)
    def keys(self, request: ApiRequest) -> Result | Continuation:
        return self._once_indexed(self.session.searched_seq, partial(self._keys, request.body))

    @ApiCall("$JETRAY.GROUP.EVICT.<stream>.<consumer>", reads_stream, Retry.NEVER)
    def evict(self, request: ApiRequest) -> Fields:
        member = decode_request(request.body, EvictRequest).member
        self.sink.cancel_member_pulls(member)
        return {"released": self.ack_handler.evict(member)}

    @ApiCall("$JETRAY.GROUP.RELEASE.<stream>.<consumer>", reads_stream, Retry.NEVER)
    def release(self, request: ApiRequest) -> Fields:
        return self._unpark(decode_request(request.body, KeyRequest), skip=False)

    @ApiCall("$JETRAY.GROUP.SKIP.<stream>.<consumer>", reads_stream, Retry.NEVER)
    def skip(self, request: ApiRequest) -> Fields:
        return self._unpark(decode_request(request.body, KeyRequest), skip=True)

    def _once_indexed(self, upto_seq: int, work: Continuation) -> Result | Continuation:
        """Do the work once the keys of the messages up to this sequence are known."""
        queues = self.ack_handler.queues
        if queues.all_fetched or queues.indexed_seq >= upto_seq:
            self.ack_handler.expire()  # which this turn would do anyway, but after the answer
            return work()
        return partial(self._once_indexed, upto_seq, work)

    def _info(self) -> Result:
        return group_views.group_info(self.context, self.ack_handler.queues, self.sink.waiting)

    def _keys(self, body: bytes) -> KeysPage | Continuation:
        request, queues = decode_request(body, KeysRequest), self.ack_handler.queues
        keys: list[Key] = [unquote_to_bytes(request.key)]
        if not request.key:
            group, offset = self.context.state.group, min(request.offset, queues.key_count)
            keys = list(group_views.keys_in_order(group, queues, offset, request.limit))
        problem = self.ack_handler.dead_letters.problem
        infos = [group_views.key_info(self.context, queues, key, problem) for key in keys]
        found: list[KeyInfo] = list(filter(None, infos))
        times = _Times()
        if found:
            self.session.fetch(times, [info.sequence for info in found])
        page = KeysPage(len(found) if request.key else queues.key_count, found)
        return self._with_ages(page, times)

    def _with_ages(self, page: KeysPage, times: _Times) -> KeysPage | Continuation:
        if self.session.is_fetching(times):
            return partial(self._with_ages, page, times)
        now_ns = self.context.replica.now.wall_ns
        for info in page.keys:
            if info.sequence in times.by_seq:
                info.age_ns = max(now_ns - times.by_seq[info.sequence], 0)
        return page

    def _unpark(self, request: KeyRequest, skip: bool) -> Fields:
        key = unquote_to_bytes(request.key) or request.sequence
        unacked = self.ack_handler.queues.busy_keys.get(key, [])
        seq = next((each for each in unacked if each in self.context.state.group.parked), None)
        if seq is None and not request.key:
            raise group_api.MESSAGE_NOT_PARKED(f"sequence {request.sequence}")
        if seq is None:
            raise group_api.KEY_NOT_PARKED(request.key)
        if request.sequence not in (0, seq):
            raise group_api.PARKED_ELSEWHERE(str(seq))
        self.ack_handler.unpark(seq, skip)
        return {"sequence": seq}
