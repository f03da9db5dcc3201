"""Finds the consumers that may want a message, without trying every one's filters."""

from collections.abc import Iterable, Sequence

from jetray.stream.state.filters import SubjectFilter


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
        """Return every consumer with a filter that matches one of the subjects, and perhaps more."""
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
