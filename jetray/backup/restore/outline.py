"""The few fields of a stream's config that backup commands act on, from either kind of server.

Unknown fields are ignored, so a config from a newer server can still be backed up.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct, ValidationError, convert

from jetray.backup.format.compression import BadBackup
from jetray.protocol.api.api_json import is_valid_name

Targets = Mapping[str, Iterable[str]]  # the streams to which each stream's groups send outputs


class _Origin(Struct):
    name: str = ""
    external: dict[str, Any] | None = None


class StreamOutline(Struct):
    """The fields of a stream's config that backup commands read. Other fields are ignored."""

    name: str = ""
    subjects: list[str] | None = None
    retention: str = "limits"
    storage: str = "file"
    num_replicas: int = 1
    max_age: int = 0
    max_bytes: int = -1
    duplicate_window: int = 0
    allow_msg_ttl: bool = False
    mirror: _Origin | None = None
    sources: list[_Origin] | None = None

    @classmethod
    def of(cls, config: dict[str, Any]) -> "StreamOutline":
        """Read a config. Raises `BadBackup` if no server would accept it."""
        try:
            outline = convert(config, cls)
        except ValidationError as error:
            raise BadBackup(f"the stream's config is invalid: {error}") from None
        if not is_valid_name(outline.name):
            raise BadBackup(f"{outline.name!r} is not a stream's name")
        return outline

    @property
    def origins(self) -> list[str]:
        """The streams of the same account that this stream sources or mirrors."""
        origins = [self.mirror] if self.mirror else self.sources or []
        return [each.name for each in origins if not each.external]


def depths(streams: Iterable[StreamOutline]) -> dict[str, int]:
    """Return the length of each stream's longest chain of origins, among these streams."""
    waiting = {each.name: each.origins for each in streams}
    found: dict[str, int] = {}
    depth = 0
    while waiting:
        ready = [name for name, origins in waiting.items() if waiting.keys().isdisjoint(origins)]
        for name in ready or list(waiting):  # filtered sources may form a cycle
            found[name] = depth
            del waiting[name]
        depth += 1
    return found


def in_backup_order(streams: list[StreamOutline], targets: Targets | None = None) -> list[str]:
    """An order in which a message that moves meanwhile is in at least one of the backups.

    WorkQueue and interest streams delete what a copy or a dead-letter stream has taken, so they go
    first, origins before copies. Other origins go after their copies, so that no mirror is ahead.
    Above all, a stream goes before its `targets`, since a group deletes each output that is stored.
    """
    depth = depths(streams)

    def rank(stream: StreamOutline) -> tuple[bool, int]:
        keeps = stream.retention == "limits"
        return keeps, -depth[stream.name] if keeps else depth[stream.name]

    names = [stream.name for stream in sorted(streams, key=rank)]
    if not targets:
        return names
    keeping = {stream.name for stream in streams if stream.retention == "limits"}
    copies = [(origin, stream.name) for stream in streams for origin in stream.origins]
    pairs = [(name, target) for name in names for target in targets.get(name, ())]
    pairs += [(origin, copy) for origin, copy in copies if origin not in keeping]
    pairs += [(copy, origin) for origin, copy in copies if origin in keeping]
    return _ordered(names, pairs)


def in_restore_order(streams: list[StreamOutline], targets: Targets) -> list[str]:
    """An order with origins before their copies, and targets before the streams that send to them.

    A group refuses a commit whose outputs have no stream, so its members must not meet it earlier.
    """
    depth = depths(streams)
    names = sorted((stream.name for stream in streams), key=depth.__getitem__)
    pairs = [(target, name) for name in names for target in targets.get(name, ())]
    if not pairs:
        return names
    copies = [(origin, stream.name) for stream in streams for origin in stream.origins]
    return _ordered(names, copies + pairs)


def _ordered(names: list[str], pairs: list[tuple[str, str]]) -> list[str]:
    """Move names forward until the first of each pair is before its second.

    A pair is passed over if it would close a cycle with earlier ones.
    """
    before: dict[str, list[str]] = {name: [] for name in names}

    def with_earlier(name: str, done: dict[str, None]) -> dict[str, None]:
        """Add a name to `done`, after all that must come before it."""
        path = [name]
        while path:
            if (earlier := next((x for x in before[path[-1]] if x not in done), None)) is None:
                done[path.pop()] = None
            else:
                path.append(earlier)
        return done

    for first, second in pairs:
        if first in before and second in before and second not in with_earlier(first, {}):
            before[second].append(first)
    order: dict[str, None] = {}
    for name in names:
        with_earlier(name, order)
    return list(order)
