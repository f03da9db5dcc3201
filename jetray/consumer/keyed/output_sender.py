"""Takes a group's committed outputs to their streams, each once and in order.

Each target has one request in flight, which is repeated until it is answered. The stream logs how
far it has taken the series along with the messages, so a repeat stores nothing twice, however late
it comes. If the stream's answer contradicts what the group knows, the target is *blocked*: it is
asked again now and then, but only an operator can start a new series.
"""

import logging
from itertools import islice, takewhile
from math import inf
from typing import Final

from msgspec import json, msgpack

from jetray.consumer import limits
from jetray.consumer.context import LeaderContext
from jetray.consumer.state import commands, records
from jetray.consumer.state.keyed_state import Target
from jetray.protocol.api.api_json import format_time
from jetray.protocol.api.state_api import BLOCKED_EVENT
from jetray.roaring import BitMap64
from jetray.store.errors import Damaged
from jetray.wire.bitmaps import oldest
from jetray.wire.consumer_feed import OutputPosition, OutputsStored, StoreOutputs
from jetray.wire.gateway import ForwardToStream

log = logging.getLogger(__name__)

_RECREATED: Final = "the stream has been recreated or restored since they were committed"
_STREAM_LOST: Final = "the stream has lost outputs that it had stored, as after a forced recovery"
_GROUP_LOST: Final = "the group has lost commits, as after a forced recovery"
_NO_ANSWER: Final = "the stream does not answer: it has no leader, or has been deleted"
_DAMAGED: Final = "the next output is damaged on this replica's disk, and is being repaired"


class TargetStatus:
    """What only the leader knows of one target: its request in flight, and why it is not moving."""

    def __init__(self) -> None:
        self.problem = ""
        self.is_blocked = False
        self.found_group = ""  # the Raft group that last answered under the stream's name
        self.request_id = 0
        self.attempts = 0  # since the stream last took any output
        self.retry_s = -inf


class OutputSender:
    """Sends each target its waiting outputs, and removes those that it has stored."""

    def __init__(self, context: LeaderContext) -> None:
        self.held_stream = ""  # its outputs stay in the outbox, while a backup takes its cut
        self._context = context
        self._replica = context.replica
        self._targets = context.state.keyed.targets
        self._statuses: dict[str, TargetStatus] = {}
        self._requests: dict[int, str] = {}  # the streams' names, by request id
        self._last_id = context.replica.random.getrandbits(48)  # unlike an earlier leader's ids

    def status(self, stream: str) -> TargetStatus:
        status = self._statuses.get(stream)
        if status is None:
            status = self._statuses[stream] = TargetStatus()
        return status

    def flush(self) -> None:
        """Send the next outputs of each target that awaits no answer, or is due for a retry."""
        now_s, room = self._context.now_s, limits.TURN_TARGETS
        for stream, target in self._targets.items():
            if not target.seqs or stream == self.held_stream:
                continue
            status = self.status(stream)
            if now_s >= status.retry_s:
                if not room:
                    self._context.schedule_next_turn()
                    return
                if not self._is_committed(stream, target):
                    continue  # the commit brings another flush
                room -= 1
                self._send(stream, target, status)
            self._replica.schedule_tick(status.retry_s)

    def on_reply(self, reply: OutputsStored) -> None:
        stream = self._requests.pop(reply.request_id, None)
        if stream is None:
            return
        target, status = self._targets[stream], self.status(stream)
        status.request_id, status.found_group = 0, reply.stream_group
        if stream == self.held_stream:
            return  # the request goes again, and gets the same answer
        position = reply.position
        count = position.count if position.series == target.series else 0
        if not target.stream_group:
            self.open(stream, reply.stream_group, target.resumed)
        elif reply.stream_group != target.stream_group:
            self._block(stream, _RECREATED)
        elif _is_ahead(position, target):
            self._block(stream, _GROUP_LOST)
        elif count < target.confirmed:
            self._block(stream, _STREAM_LOST)
        else:
            status.problem, status.is_blocked = reply.problem, False
            if count > target.dequeued:
                self._remove(stream, oldest(target.seqs, count - target.dequeued), stored=True)
                status.attempts, status.retry_s = 0, -inf

    def open(self, stream: str, stream_group: str, resumed: bool = False) -> None:
        """Start a new series for a stream, with any outputs that wait for it."""
        self._forget_status(stream)
        self._context.propose(
            commands.OpenTarget(stream, stream_group, self._replica.epoch, resumed)
        )

    def resume(self, stream: str) -> None:
        """Send a blocked target's outputs to whichever stream has its name now."""
        target, messages = self._targets[stream], self._replica.messages
        lost = BitMap64(target.seqs - messages.live)
        lost.remove_range(messages.last_seq + 1, messages.last_seq + (1 << 32))
        if lost:
            self._remove(stream, lost, stored=False)
        self.open(stream, self.status(stream).found_group, resumed=True)

    def drop_first(self, stream: str) -> None:
        """Give up a target's oldest output. The series goes on, so no other is stored twice."""
        self._remove(stream, oldest(self._targets[stream].seqs, 1), stored=False)
        status = self.status(stream)
        self._requests.pop(status.request_id, None)
        status.request_id, status.attempts, status.retry_s = 0, 0, -inf

    def drop_all(self, stream: str) -> None:
        """Give up all of a target's outputs. A blocked target is resumed, and any other closed."""
        if seqs := self._targets[stream].seqs.copy():
            self._context.propose(commands.RemoveOutputs(stream, seqs, 0, False))
        if self.status(stream).is_blocked:
            self.resume(stream)
        else:
            self.close(stream)

    def close(self, stream: str) -> None:
        """Forget a target whose queue is empty."""
        self._forget_status(stream)
        self._context.propose(commands.CloseTarget(stream))

    def _is_committed(self, stream: str, target: Target) -> bool:
        """Whether the target's series and its first output have committed."""
        committed = self._context.committed.keyed.targets.get(stream)
        if committed is None or committed.series != target.series:
            return False
        return target.seqs.min() in committed.seqs

    def _send(self, stream: str, target: Target, status: TargetStatus) -> None:
        context, replica = self._context, self._replica
        if status.request_id and status.attempts > 1 and not status.is_blocked:
            status.problem = _NO_ANSWER
        gateways, attempt = replica.gateways(), status.attempts
        status.attempts += 1
        delay_s = min(limits.RETRY_S * status.attempts, limits.MAX_RETRY_S)
        status.retry_s = context.now_s + delay_s
        if target.series[0] != replica.epoch or target.seqs.min() not in replica.messages.live:
            self._block(stream, _GROUP_LOST)
            return
        if not status.request_id:
            self._last_id += 1
            status.request_id, self._requests[self._last_id] = self._last_id, stream
        try:
            request = self._next_request(target, status.request_id)
        except Damaged:
            status.problem = _DAMAGED
            return
        if gateways:
            forward = ForwardToStream(context.spec.account, stream, msgpack.encode(request))
            replica.send_to_gateway(gateways[attempt % len(gateways)], forward)

    def _next_request(self, target: Target, request_id: int) -> StoreOutputs:
        messages = self._replica.messages
        seqs = takewhile(messages.live.__contains__, islice(target.seqs, limits.SENT_OUTPUTS))
        batch = messages.read(list(seqs), limits.SENT_OUTPUT_BYTES)
        subjects: list[bytes] = []
        blocks: list[bytes] = []
        for header in batch.headers:
            subject, block = records.decode_output(header)
            subjects.append(subject)
            blocks.append(block)
        return StoreOutputs(
            request_id,
            self._replica.address.mailbox,
            target.stream_group,
            target.series,
            target.resumed,
            target.confirmed,
            target.dequeued + 1,
            subjects,
            blocks,
            batch.payloads,
        )

    def _remove(self, stream: str, seqs: BitMap64, stored: bool) -> None:
        size_bytes = self._replica.messages.totals(seqs).size_bytes
        command = commands.RemoveOutputs(stream, seqs, size_bytes, stored)
        if stored:
            self._context.propose_soon(command)
        else:
            self._context.propose(command)

    def _forget_status(self, stream: str) -> None:
        if (status := self._statuses.pop(stream, None)) is not None:
            self._requests.pop(status.request_id, None)

    def _block(self, stream: str, reason: str) -> None:
        """Mark a target as blocked, and raise the alert if it was not."""
        status = self.status(stream)
        was_blocked, status.is_blocked, status.problem = status.is_blocked, True, reason
        if not was_blocked:
            # A deposed leader finds the stream ahead too, with the outputs of its successor.
            self._replica.read_index(lambda: self._alert(stream, reason))

    def _alert(self, stream: str, reason: str) -> None:
        spec, replica = self._context.spec, self._replica
        log.warning(
            "the outputs of group %r of stream %r for stream %r are blocked, since %s."
            " `jetray group outputs` resumes or drops them",
            *(spec.name, spec.stream, stream, reason),
        )
        event = {
            "type": "io.jetray.advisory.v1.outbox_blocked",
            "timestamp": format_time(replica.now.wall_ns),
            "stream": spec.stream,
            "consumer": spec.name,
            "target": stream,
            "reason": reason,
        }
        subject = f"{BLOCKED_EVENT}.{spec.stream}.{spec.name}".encode()
        for gateway in replica.gateways()[:1]:
            self._context.outbox.add_advisory(gateway, subject, json.encode(event))
        self._context.schedule_next_turn()


def _is_ahead(position: OutputPosition, target: Target) -> bool:
    """Whether a stream has had outputs that the group knows nothing of."""
    if position.series == target.series:
        return position.count > target.dequeued + len(target.seqs)
    has_other_epoch = position.count > 0 and position.series[0] != target.series[0]
    return position.series > target.series or (has_other_epoch and not target.resumed)
