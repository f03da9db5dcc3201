"""The options of a run, and the subjects and payloads that they describe."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from jetray.protocol import subjects

MAX_PAYLOAD_FILE_BYTES = 64 * 2**20
RESERVED = "locust.jobs.>", "locust.keyed.>", "locust.echo", "_INBOX.>"


class CannotRun(Exception):
    """The options or the server do not allow a run. The message says what to change."""


@dataclass(frozen=True)
class Settings:
    """What a run sends. `patterns` is empty if it sends to its default subjects."""

    replicas: int
    batch_size: int
    patterns: list[str]
    ids: int
    payloads: list[bytes]

    @classmethod
    def from_options(cls, options: Any) -> Self:
        """Check Locust's parsed options, and read the payloads. Raises `CannotRun`."""
        for name, least in ("replicas", 1), ("batch", 1), ("ids", 1), ("size", 0), ("pause", 0):
            if not getattr(options, name) >= least:
                raise CannotRun(f"--{name} must be {least} or more")
        return cls(
            replicas=options.replicas,
            batch_size=options.batch,
            patterns=_patterns(options.subjects) if options.subjects.strip() else [],
            ids=options.ids,
            payloads=_payloads(Path(options.payloads))
            if options.payloads
            else [b" " * options.size],
        )

    def subjects(self, count: int) -> list[str]:
        """Pick a pattern for each of `count` messages, and one id for all of their wildcards."""
        number = str(random.randrange(self.ids))
        return [
            ".".join(number if token in ("*", ">") else token for token in pattern.split("."))
            for pattern in random.choices(self.patterns, k=count)
        ]


def _patterns(option: str) -> list[str]:
    patterns = [each.strip() for each in option.split(",")]
    for pattern in patterns:
        if not subjects.is_valid_filter(pattern.encode()):
            raise CannotRun(f"--subjects: {pattern!r} is not a subject or a pattern")
        if pattern.startswith(("$", "*.", ">")) or pattern == "*":
            raise CannotRun(f"--subjects: {pattern!r} would take the server's own subjects")
    for one, other in *itertools.combinations(patterns, 2), *itertools.product(patterns, RESERVED):
        if subjects.overlap(one.encode(), other.encode()):
            raise CannotRun(f"--subjects: {one!r} overlaps {other!r}")
    return patterns


def _payloads(path: Path) -> list[bytes]:
    """Return the lines of a UTF-8 file, except the blank ones."""
    try:
        if path.stat().st_size > MAX_PAYLOAD_FILE_BYTES:
            raise CannotRun(f"--payloads: {path} is over {MAX_PAYLOAD_FILE_BYTES >> 20} MiB")
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise CannotRun(f"--payloads: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CannotRun(f"--payloads: {path} is not UTF-8 text") from None
    if not (payloads := [line.encode() for line in lines if line.strip()]):
        raise CannotRun(f"--payloads: {path} is empty")
    return payloads
