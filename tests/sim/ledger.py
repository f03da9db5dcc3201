"""The least state machine that can pass for a stream, so that a failure is the driver's own."""

from collections import defaultdict
from functools import partial

from msgspec import json, msgpack
from pyroaring import BitMap64

from jetray.protocol.traffic import Publishes, Replies, Response, Route
from jetray.raft.entry import Kind
from jetray.replica.machine import Image
from jetray.store.run import Run, decode_head, encode_run
from tests.sim.gateway import ACCOUNT
from tests.sim.world import Violation

_SEQUENCES_PER_PART = 50


class Ledger:
    def __init__(self, port, assignment):
        self._port = port
        self._last_seq = self._proposed_seq = 0
        self._answers = defaultdict(list)  # by index

    def image(self):
        name = self._part_name()
        return Image(self._port.applied, msgpack.encode(self._last_seq), {name: name.encode})

    def restore(self, state, parts):
        self._last_seq = msgpack.decode(state)
        if parts and dict(parts) != {self._part_name(): self._part_name().encode()}:
            raise Violation(f"a checkpoint at sequence {self._last_seq} has the parts {parts}")

    def apply(self, entry):
        messages = self._port.messages
        if entry.kind == Kind.MESSAGES:
            head = decode_head(entry.data)
            messages.add(entry.index, head)
            self._last_seq = head.seqs[-1]
        elif entry.kind == Kind.COMMAND:
            start, stop, erase = msgpack.decode(entry.data)
            doomed = BitMap64(range(start, stop)) & messages.live
            if erase and doomed:
                messages.erase(doomed.min())
            else:
                messages.remove_many(doomed)
        for answer in self._answers.pop(entry.index, ()):
            answer()

    def expires(self):
        return False

    def lead(self):
        self._proposed_seq = self._last_seq
        self._port.announce(Route(self._port.address.box, "stream"))

    def follow(self):
        self._answers.clear()

    def serve(self, gateway, message):
        port = self._port
        if not port.leading:
            return
        if isinstance(message, Publishes):
            self._publish(gateway, message)
        elif message.action == "STREAM.INFO":
            port.read(lambda: self._respond(gateway, message, state={"last_seq": self._last_seq}))
        else:
            body = json.decode(message.body)
            seq, purge = body["seq"], message.action == "STREAM.PURGE"
            erase = not purge and not body["no_erase"]
            index = port.propose(
                msgpack.encode((0, seq, erase) if purge else (seq, seq + 1, erase))
            )
            self._answers[index].append(partial(self._respond, gateway, message, success=True))

    def _publish(self, gateway, message):
        if self._port.full:
            return
        first = self._proposed_seq + 1
        self._proposed_seq += len(message.subjects)
        run = Run(first, first, message.subjects, message.headers, message.payloads)
        acks = [json.encode({"seq": seq}) for seq in range(first, self._proposed_seq + 1)]
        answer = partial(self._port.answer, gateway, Replies(ACCOUNT, message.replies, acks))
        self._answers[self._port.propose(encode_run(run), Kind.MESSAGES)].append(answer)

    def _respond(self, gateway, request, **body):
        self._port.answer(gateway, Response(request.id, json.encode(body)))

    def _part_name(self):
        return f"p{self._last_seq // _SEQUENCES_PER_PART}"

    def _ignore(self, *args):
        pass

    assign = receive = report = link_changed = tick = flush = _ignore
