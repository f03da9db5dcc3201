"""The cluster's JetStream domain, which is another name for its API."""

import re


class Domain:
    def __init__(self, name: str) -> None:
        self.name = name
        self._prefix = f"$JS.{name}.API.".encode()
        # Clients with a domain write to buckets and object stores under its prefix too.
        self._store = re.compile(re.escape(self._prefix) + rb"\$(KV|OBJ)\.")

    def resolve_all(self, subjects: list[bytes]) -> list[bytes]:
        """Each subject as a client without the domain would have sent it."""
        return (
            list(map(self._resolve, subjects)) if self._prefix in b" ".join(subjects) else subjects
        )

    def _resolve(self, subject: bytes) -> bytes:
        if not subject.startswith(self._prefix):
            return subject
        rest = subject[len(self._prefix) :]
        return rest if self._store.match(subject) else b"$JS.API." + rest
