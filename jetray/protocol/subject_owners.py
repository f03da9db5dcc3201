"""Finds the streams whose subjects overlap with a filter.

No two streams of one account overlap, so a subject has one owner.
"""

from collections.abc import Iterable, Iterator


class _Branch:
    __slots__ = ("children", "owner")

    def __init__(self) -> None:
        self.children: dict[str, _Branch] = {}
        self.owner = ""


class SubjectOwners:
    """Maps each account's subjects to their streams, as a tree of tokens."""

    def __init__(self) -> None:
        self._root = _Branch()

    def add(self, account: str, subjects: Iterable[str], owner: str) -> None:
        for subject in subjects:
            branch = self._root
            for token in (account, *subject.split(".")):
                branch = branch.children.setdefault(token, _Branch())
            branch.owner = owner

    def remove(self, account: str, subjects: Iterable[str]) -> None:
        for subject in subjects:
            tokens, path = (account, *subject.split(".")), [self._root]
            for token in tokens:
                path.append(path[-1].children[token])
            path[-1].owner = ""
            for token in reversed(tokens):
                branch = path.pop()
                if not branch.owner and not branch.children:
                    del path[-1].children[token]

    def overlapping(self, account: str, subject: str) -> Iterator[str]:
        """Yield the owners that share a subject with this filter, some more than once."""
        tokens, top = subject.split("."), self._root.children.get(account)
        stack = [(top, 0)] if top else []
        while stack:
            branch, depth = stack.pop()
            if depth >= len(tokens):
                if branch.owner:
                    yield branch.owner
                if tokens[-1] == ">":
                    stack.extend((child, depth) for child in branch.children.values())
                continue
            token, children = tokens[depth], branch.children
            for key in children if token in ("*", ">") else (token, "*", ">"):
                if key == ">" and key in children:
                    yield children[key].owner
                elif key in children:
                    stack.append((children[key], depth + 1))
