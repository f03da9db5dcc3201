"""What the client raises. An argument that is wrong in itself raises ValueError or TypeError.

Each error keeps all its fields in `args`, so that it can be copied to another process.
"""


class ClientError(Exception):
    """The base of the client's errors."""

    def __str__(self) -> str:
        return str(self.args[0])


class Refused(ClientError):
    """The server rejected the call, which changed nothing. `code` is JetStream's, or else 0."""

    def __init__(self, reason: str, code: int = 0) -> None:
        super().__init__(reason, code)
        self.code = code


class Unavailable(ClientError):
    """The server did not answer in time. If the call was an append, nothing was stored."""


class Conflict(ClientError):
    """The aggregate is not at the expected version, so nothing was stored."""

    def __init__(self, aggregate: str, expected: int, actual: int) -> None:
        super().__init__(aggregate, expected, actual)
        self.aggregate = aggregate
        self.expected = expected
        self.actual = actual

    def __str__(self) -> str:
        return f"{self.aggregate!r} is at version {self.actual}, not {self.expected}"


class OutcomeUnknown(ClientError):
    """An append is either stored whole or not at all, and the client could not learn which.

    To find out, repeat the same append with this `id`.
    """

    def __init__(self, reason: str, id: str) -> None:
        super().__init__(reason, id)
        self.id = id

    def __str__(self) -> str:
        return (
            f"the events may or may not be stored: {self.args[0]}."
            f" To find out, repeat the append with id={self.id!r}"
        )


class IngestFailed(ClientError):
    """An ingest stopped early. `__cause__` is the error that stopped it.

    The first `stored` events are stored. The next `uncertain` may be, and no later one is.
    """

    def __init__(self, reason: str, stored: int, uncertain: int) -> None:
        super().__init__(reason, stored, uncertain)
        self.stored = stored
        self.uncertain = uncertain

    def __str__(self) -> str:
        maybe = f", and perhaps up to {self.uncertain} more" if self.uncertain else ""
        return f"the ingest stopped with {self.stored} stored{maybe}: {self.args[0]}"
