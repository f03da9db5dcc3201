"""Stores the outputs that groups with state send, each once and in order.

For each group, the stream logs how many of a series' outputs it has taken, in the entry that holds
them. That position is never pruned, so a repeat is known however late it comes. The stream judges
nothing else: it answers with its position, and the group decides whether that is a mismatch.
"""

from functools import partial

from jetray.protocol.api.errors import ApiError
from jetray.stream.context import StreamContext
from jetray.stream.jobs import Job, JobQueue, RetryLater, Sliced, Wait
from jetray.stream.limits import OUTPUT_SENDERS
from jetray.stream.write.admission import Admission
from jetray.stream.write.incoming import Write, single_write
from jetray.wire.consumer_feed import OutputPosition, OutputsStored, StoreOutputs
from jetray.wire.envelope import Address

_NO_POSITION = OutputPosition((-1, 0), 0)


class OutputIngest:
    """Takes groups' outputs through admission, as jobs among the stream's publishes."""

    def __init__(self, stream: StreamContext, admission: Admission, jobs: JobQueue) -> None:
        self._replica, self._state, self._jobs = stream.replica, stream.state, jobs
        self._contents = stream.contents
        self._admission, self._writer = admission, admission.writer
        self._proposed: dict[str, OutputPosition] = {}  # by this leader, and perhaps not applied
        self._queued: set[tuple[Address, int]] = set()  # requests whose jobs have not begun

    def receive(self, sender: Address, request: StoreOutputs) -> None:
        """Queue a request. While the stream is overloaded it is dropped, and is sent again."""
        if (sender, request.request_id) not in self._queued and not self._jobs.overloaded:
            self._queued.add((sender, request.request_id))
            self._jobs.submit(self._store(sender, request))

    def _store(self, sender: Address, request: StoreOutputs) -> Job:
        self._queued.discard((sender, request.request_id))
        own_group, known, problem = self._replica.address.mailbox, self._state.output_positions, ""
        position = self._proposed.get(request.sender) or known.get(request.sender, _NO_POSITION)
        count = position.count if position.series == request.series else 0
        continues = position.series <= request.series and count >= request.confirmed
        if position is not _NO_POSITION and position.series[0] != request.series[0]:
            continues = continues and request.resumed
        start = max(count + 1 - request.first_number, 0)  # of those that are not repeats
        if position is _NO_POSITION and len(known) >= OUTPUT_SENDERS:
            problem = f"the stream has had outputs from {OUTPUT_SENDERS} groups, which is the most"
        elif self._contents.config.mirror is not None:
            problem = "the stream is a mirror, which takes no outputs"
        elif request.stream_group == own_group and continues and start < len(request.subjects):
            subjects = self._admission.transformed(request.subjects[start:])
            new = Write(subjects, request.headers[start:], request.payloads[start:], {})
            staged, problem = yield from self._stage(new)
            if staged:
                position = OutputPosition(request.series, request.first_number + start + staged - 1)
                self._proposed[request.sender] = position
                self._writer.set_output_position(request.sender, position)
                yield from self._writer.propose_draft()
        reply = OutputsStored(request.request_id, own_group, position, problem)
        self._replica.after_commit(partial(self._replica.send_to_machine, sender, reply))

    def _stage(self, outputs: Write) -> Sliced[tuple[int, str]]:
        """Stage as many outputs as the stream lets in. Return their count, and what stops the next.

        Only the first may wait, since a draft must not be proposed without its position.
        """
        admission, at = self._admission, 0
        if admission.admit_plain(outputs, {}):
            return len(outputs.subjects), ""
        while at < len(outputs.subjects):
            write = single_write(outputs.subjects[at], outputs.headers[at], outputs.payloads[at])
            try:
                admission.check_message(write.headers[0], write.payloads[0])
                if at and admission.needs_own_entry(write):
                    break
                admission.admit(write)
            except ApiError as error:
                return at, f"the stream refuses the next one: {error.body.description}"
            except RetryLater:
                if at:
                    break
                yield Wait.APPLIED
            else:
                at += 1
        return at, ""
