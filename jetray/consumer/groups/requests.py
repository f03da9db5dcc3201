"""A group's answers to `$JETRAY.GROUP.>`."""

from functools import partial
from urllib.parse import unquote_to_bytes

from msgspec import to_builtins

from jetray.consumer.groups import views
from jetray.consumer.groups.lines import Key
from jetray.consumer.groups.verdicts import Verdicts
from jetray.consumer.pulls import PullOutlet
from jetray.consumer.requests import Fields, Handler
from jetray.consumer.source import Source
from jetray.consumer.tenure import Tenure
from jetray.protocol import group_api
from jetray.protocol.api_json import decode_request
from jetray.protocol.group_api import EvictRequest, KeyInfo, KeyRequest, KeysPage, KeysRequest
from jetray.store.messages import Batch
from jetray.stream.feed_letters import Form


class _Times:
    form: Form = "times"

    def __init__(self) -> None:
        self.by_seq: dict[int, int] = {}

    def stock(self, batch: Batch) -> None:
        self.by_seq = dict(zip(batch.seqs, batch.times, strict=True))


class GroupRequests:
    def __init__(
        self, tenure: Tenure, source: Source, verdicts: Verdicts, outlet: PullOutlet
    ) -> None:
        self._tenure = tenure
        self._source = source
        self._verdicts = verdicts
        self._outlet = outlet
        self.actions: dict[str, Handler] = {
            "GROUP.INFO": partial(self._once_indexed, self._info, None),
            "GROUP.KEYS": partial(self._once_indexed, self._keys, None),
            "GROUP.EVICT": self._evict,
            "GROUP.RELEASE": partial(self._unpark, False),
            "GROUP.SKIP": partial(self._unpark, True),
        }

    def _once_indexed(self, handler: Handler, upto: int | None, body: bytes) -> Fields | Handler:
        """Wait for the keys of the messages that were there when the request came."""
        lines = self._verdicts.lines
        upto = self._source.searched if upto is None else upto
        if lines.all_read or lines.indexed >= upto:
            self._verdicts.expire()
            return handler(body)
        return partial(self._once_indexed, handler, upto)

    def _info(self, body: bytes) -> Fields:
        info = views.group_info(self._tenure, self._verdicts.lines, self._outlet.waiting)
        return dict(to_builtins(info))

    def _keys(self, body: bytes) -> Fields | Handler:
        request, lines = decode_request(body, KeysRequest), self._verdicts.lines
        keys: list[Key] = [unquote_to_bytes(request.key)]
        if not request.key:
            offset = min(request.offset, views.key_count(lines))
            keys = list(views.keys_in_order(self._tenure, lines, offset, request.limit))
        problem = self._verdicts.dead_letters.problem
        infos = [views.key_info(self._tenure, lines, key, problem) for key in keys]
        found: list[KeyInfo] = list(filter(None, infos))
        times = _Times()
        if found:
            self._source.ask(times, [info.sequence for info in found])
        page = KeysPage(len(found) if request.key else views.key_count(lines), found)
        return self._with_ages(page, times, body)

    def _with_ages(self, page: KeysPage, times: _Times, body: bytes) -> Fields | Handler:
        if self._source.fetching(times):
            return partial(self._with_ages, page, times)
        for info in page.keys:
            if info.sequence in times.by_seq:
                info.age_ns = max(self._tenure.port.now.wall_ns - times.by_seq[info.sequence], 0)
        return dict(to_builtins(page))

    def _evict(self, body: bytes) -> Fields:
        member = decode_request(body, EvictRequest).member
        self._outlet.dismiss(member)
        return {"released": self._verdicts.evict(member)}

    def _unpark(self, skip: bool, body: bytes) -> Fields:
        request = decode_request(body, KeyRequest)
        line = self._verdicts.lines.busy.get(unquote_to_bytes(request.key) or request.sequence, [])
        seq = next(filter(self._tenure.state.holds.parked.__contains__, line), None)
        if seq is None and not request.key:
            raise group_api.MESSAGE_NOT_PARKED(f"sequence {request.sequence}")
        if seq is None:
            raise group_api.KEY_NOT_PARKED(request.key)
        if request.sequence not in (0, seq):
            raise group_api.PARKED_ELSEWHERE(str(seq))
        self._verdicts.unpark(seq, skip)
        return {"sequence": seq}
