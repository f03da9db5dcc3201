"""A queue of messages that were delivered before, and whose bodies are needed again."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice

from jetray.store.messages import Batch
from jetray.stream.feed_letters import Form

Body = tuple[int, bytes, bytes, bytes]  # time, subject, headers, payload


class Recall:
    form: Form = "bodies"

    def __init__(self) -> None:
        self._queue: OrderedDict[int, None] = OrderedDict()
        self._bodies: dict[int, Body] = {}  # of the first in the queue

    def __len__(self) -> int:
        return len(self._queue)

    def __contains__(self, seq: int) -> bool:
        return seq in self._queue

    def add(self, seqs: Iterable[int]) -> None:
        self._queue.update(dict.fromkeys(seqs))

    def discard(self, seqs: Iterable[int]) -> None:
        if self._queue:
            for seq in seqs:
                self._queue.pop(seq, None)
                self._bodies.pop(seq, None)

    def unread(self, count: int) -> list[int]:
        """The next sequences to fetch, once the last ones have been used."""
        if not self._queue or next(iter(self._queue)) in self._bodies:
            return []
        return list(islice(self._queue, count))

    def stock(self, batch: Batch) -> None:
        bodies = zip(batch.times, batch.subjects, batch.headers, batch.payloads, strict=True)
        pairs = zip(batch.seqs, bodies, strict=True)
        self._bodies = {seq: body for seq, body in pairs if seq in self._queue}

    def peek(self, count: int) -> Batch:
        batch = Batch([], [], [], [], [])
        for seq in islice(self._queue, count):
            if seq not in self._bodies:
                break
            time_ns, subject, headers, payload = self._bodies[seq]
            batch.seqs.append(seq)
            batch.times.append(time_ns)
            batch.subjects.append(subject)
            batch.headers.append(headers)
            batch.payloads.append(payload)
        return batch
