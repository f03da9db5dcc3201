"""Subject filters: one that can search sorted subjects, and an index of consumers' filters.

Both may offer too much, and neither ever skips a match.
"""

from collections.abc import Iterable, Sequence


class SubjectFilter:
    """Matches subjects against one filter, and says where in sorted order the next match may be."""

    __slots__ = ("_literals", "_only_prefix", "_open", "_width", "literal", "prefix")

    def __init__(self, text: bytes) -> None:
        tokens = text.split(b".")
        self._open = tokens[-1] == b">"
        self._width = len(tokens)
        self._literals: list[tuple[int, bytes]] = []
        prefix_size = fixed = 0  # the bytes and the tokens before the first wildcard
        for at in range(len(tokens) - self._open):
            if tokens[at] != b"*":
                self._literals.append((at, tokens[at]))
                if at == fixed:
                    prefix_size, fixed = prefix_size + len(tokens[at]) + 1, fixed + 1
        self.literal = fixed == len(tokens)
        self.prefix = text[:prefix_size]
        self._only_prefix = fixed == len(self._literals) and not self.literal

    def matches(self, subject: bytes) -> bool:
        if self._only_prefix:  # as most filters are, and then the subject need not be split
            if not subject.startswith(self.prefix):
                return False
            width = subject.count(b".") + 1
            return width == self._width or (self._open and width > self._width)
        tokens = subject.split(b".")
        if len(tokens) != self._width and not (self._open and len(tokens) > self._width):
            return False
        for at, token in self._literals:  # noqa: SIM110 (a generator costs three times as much)
            if tokens[at] != token:
                return False
        return True

    def after(self, subject: bytes) -> bytes | None:
        """Return a bound above `subject` with no match in between, or None if no match follows."""
        tokens = subject.split(b".")
        for at, token in self._literals:
            if at < len(tokens) and tokens[at] != token:
                wanted = b".".join([*tokens[:at], token]) + (b"." if at + 1 < self._width else b"")
                if subject < wanted:
                    return wanted
                return _past_children(tokens[:at]) if at else None
        if len(tokens) > self._width and not self._open:
            return _past_children(tokens[: self._width])
        return subject + b"\0"


def _past_children(tokens: list[bytes]) -> bytes:
    return b".".join(tokens) + b"/"  # the byte after the dot


class FilterIndex:
    """Indexes consumers' Raft groups by the literal prefixes of their filters."""

    def __init__(self) -> None:
        self._by_prefix: dict[bytes, dict[str, None]] = {}

    def add(self, raft_group: str, filters: Sequence[bytes]) -> None:
        for prefix in _prefixes(filters):
            self._by_prefix.setdefault(prefix, {})[raft_group] = None

    def remove(self, raft_group: str, filters: Sequence[bytes]) -> None:
        for prefix in _prefixes(filters):
            del self._by_prefix[prefix][raft_group]
            if not self._by_prefix[prefix]:
                del self._by_prefix[prefix]

    def candidates(self, subjects: Iterable[bytes]) -> dict[str, None]:
        """Return every consumer whose filters match one of the subjects, and perhaps more."""
        keys = {b"": None}
        if len(self._by_prefix) > (b"" in self._by_prefix):
            for subject in dict.fromkeys(subjects):
                keys[subject] = None
                end = subject.rfind(b".")
                while end >= 0 and (prefix := subject[: end + 1]) not in keys:
                    keys[prefix] = None
                    end = subject.rfind(b".", 0, end)
        found: dict[str, None] = {}
        for groups in filter(None, map(self._by_prefix.get, keys)):
            found |= groups
        return found


def _prefixes(filters: Sequence[bytes]) -> dict[bytes, None]:
    return dict.fromkeys(SubjectFilter(text).prefix for text in filters or [b">"])
