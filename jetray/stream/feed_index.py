"""Finds the consumers that may want a message, without trying every one's filters."""

from collections.abc import Iterable, Sequence

from jetray.stream.filters import Filter


class FilterIndex:
    """Groups by the literal beginnings of their filters."""

    def __init__(self) -> None:
        self._groups: dict[bytes, dict[str, None]] = {}

    def add(self, group: str, filters: Sequence[bytes]) -> None:
        for prefix in _prefixes(filters):
            self._groups.setdefault(prefix, {})[group] = None

    def remove(self, group: str, filters: Sequence[bytes]) -> None:
        for prefix in _prefixes(filters):
            del self._groups[prefix][group]
            if not self._groups[prefix]:
                del self._groups[prefix]

    def candidates(self, subjects: Iterable[bytes]) -> dict[str, None]:
        """Every group with a filter that matches one of the subjects, and perhaps more."""
        keys = {b"": None}
        if len(self._groups) > (b"" in self._groups):
            for subject in dict.fromkeys(subjects):
                keys[subject] = None
                end = subject.rfind(b".")
                while end >= 0 and (prefix := subject[: end + 1]) not in keys:
                    keys[prefix] = None
                    end = subject.rfind(b".", 0, end)
        found: dict[str, None] = {}
        for groups in filter(None, map(self._groups.get, keys)):
            found |= groups
        return found


def _prefixes(filters: Sequence[bytes]) -> dict[bytes, None]:
    return dict.fromkeys(Filter(text).prefix for text in filters or [b">"])
