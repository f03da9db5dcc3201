"""StoredBatch."""

from msgspec import Struct

from jetray.store.format.run import MessageRun


class StoredBatch(Struct, gc=False):
    """Stored messages as parallel columns, each with its sequence and its time in nanoseconds."""

    seqs: list[int]
    times: list[int]
    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]

    def as_run(self) -> MessageRun:
        """Of a batch that is ascending and not empty."""
        seqs, times = self.seqs, self.times
        adjoin = seqs[-1] - seqs[0] == len(seqs) - 1
        evenly = times == list(range(times[0], times[0] + len(times)))
        columns = self.subjects, self.headers, self.payloads
        return MessageRun(
            seqs[0], times[0], *columns, b"", None if adjoin else seqs, None if evenly else times
        )
