"""`StoredBatch`: a stream's messages as the store returns them, and as actors pass them on.

All five columns have the same length.
"""

from msgspec import Struct


class StoredBatch(Struct, gc=False):
    """Stored messages as parallel columns, each with its sequence and its time in nanoseconds."""

    seqs: list[int]
    times: list[int]
    subjects: list[bytes]
    headers: list[bytes]
    payloads: list[bytes]

    @property
    def columns(self) -> tuple[list[int], list[int], list[bytes], list[bytes], list[bytes]]:
        """The fields in order. Unlike `astuple`, this keeps their types."""
        return self.seqs, self.times, self.subjects, self.headers, self.payloads
