"""The cluster's JetStream domain: `$JS.<domain>.API` as a second prefix for the API.

Subjects are rewritten before permissions and routing, which therefore never see the domain.
"""

import re


class Domain:
    """Rewrites subjects under a domain's prefix to their usual form."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._prefix = f"$JS.{name}.API.".encode()
        # Clients with a domain write to buckets and object stores under its prefix too.
        self._store = re.compile(re.escape(self._prefix) + rb"\$(KV|OBJ)\.")

    def resolve_all(self, subjects: list[bytes]) -> list[bytes]:
        """Return each subject as a client without the domain would have sent it."""
        needed = self._prefix in b" ".join(subjects)
        return list(map(self._resolve, subjects)) if needed else subjects

    def _resolve(self, subject: bytes) -> bytes:
        if not subject.startswith(self._prefix):
            return subject
        rest = subject[len(self._prefix) :]
        return rest if self._store.match(subject) else b"$JS.API." + rest
