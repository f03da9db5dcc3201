"""Creating and inspecting message groups, which only jetray has."""

import math
from collections.abc import AsyncIterator, Sequence
from typing import Literal, TypeVar

from msgspec import Struct

from jetray.client.api import Api, NoResponders, check_name, has_code
from jetray.client.errors import Refused
from jetray.client.events import check_filter
from jetray.protocol.api import errors, group_api, state_api
from jetray.protocol.api.consumer_api import DEAD_LETTER
from jetray.protocol.api.group_api import GroupInfo, KeyInfo, KeysPage

T = TypeVar("T")


class Settings(Struct, frozen=True, kw_only=True):
    """What `Stream.create_group` and `jetray group create` are given."""

    key: str
    filters: Sequence[str]
    state: bool
    dead_letter: str | None
    on_dead: Literal["continue", "hold"] | None
    max_deliver: int | None
    ack_wait_s: float
    max_leases: int

    def request(self, stream: str, name: str) -> dict[str, object]:
        """Return the body of the `CONSUMER.CREATE` request."""
        metadata = {
            group_api.KEY: self.key,
            DEAD_LETTER: self.dead_letter,
            group_api.ON_DEAD: self.on_dead,
            group_api.STATE: "true" if self.state else None,
        }
        config = {
            "durable_name": name,
            "ack_policy": "explicit",
            "ack_wait": round(self.ack_wait_s * 1e9),
            "max_deliver": self.max_deliver or 0,
            "max_ack_pending": self.max_leases,
            "filter_subjects": list(self.filters),
            "metadata": {key: value for key, value in metadata.items() if value is not None},
        }
        return {"stream_name": stream, "config": config, "action": "create"}


class _Created(Struct):
    name: str


class Group:
    """A message group, as `Stream.create_group` and `Stream.group` return it."""

    def __init__(self, api: Api, name: str) -> None:
        check_name(name, "group")
        self._api = api
        self.name = name

    async def info(self) -> GroupInfo:
        """Return the group's members, and its counts of keys, messages, values and outputs."""
        return await self._call("INFO", GroupInfo, None)

    async def list_keys(self) -> AsyncIterator[KeyInfo]:
        """List the keys that have unfinished messages, parked ones first.

        The list comes in pages of 1,000. A key that changes between two may be missed or repeated.
        """
        offset = 0
        while True:
            request = group_api.KeysRequest(offset=offset, limit=group_api.KEYS_PAGE)
            page = await self._call("KEYS", KeysPage, request)
            for key in page.keys:
                yield key
            offset += len(page.keys)
            if not page.keys or offset >= page.total:
                return

    async def state(self, key: str | bytes) -> bytes | None:
        """Return a key's value in a group with state, or None if it has none."""
        stored = group_api.stored_key(key.encode() if isinstance(key, str) else key)
        request = state_api.ValueRequest(group_api.quote_key(stored).decode())
        try:
            return (await self._call("STATE.GET", state_api.KeyValue, request)).value or b""
        except Refused as refusal:
            if has_code(refusal, state_api.NO_VALUE):
                return None
            raise

    async def _call(self, action: str, kind: type[T], body: object) -> T:
        return await _call(self._api, self.name, action, kind, body)


async def create(api: Api, name: str, settings: Settings) -> Group:
    group = Group(api, name)
    if isinstance(settings.filters, str):
        raise TypeError("filters must be a list of subjects, not one str")
    for subject in settings.filters:
        check_filter(subject)
    if not 0 < settings.ack_wait_s < math.inf:
        raise ValueError(f"ack_wait_s must be over 0, not {settings.ack_wait_s}")
    await require_jetray(api, name)
    subject = f"$JS.API.CONSUMER.CREATE.{api.stream}.{name}"
    try:
        await api.call(subject, _Created, settings.request(api.stream, name), api.tries())
    except Refused as refusal:
        if not has_code(refusal, errors.CONSUMER_EXISTS):
            raise
        raise Refused(
            f"{name} exists on stream {api.stream}, with other settings. `nats consumer edit`"
            " changes most of them, but key and state are fixed when a group is created",
            refusal.code,
        ) from None
    return group


async def require_jetray(api: Api, name: str) -> None:
    """Refuse a server without groups. It would take a group's config, and make a plain consumer."""
    try:
        await _call(api, name, "INFO", GroupInfo, None)
    except Refused as refusal:
        if not refusal.code:  # which any answer of jetray has
            raise


async def _call(api: Api, name: str, action: str, kind: type[T], body: object) -> T:
    subject, tries = f"$JETRAY.GROUP.{action}.{api.stream}.{name}", api.tries()
    try:
        return await api.call(subject, kind, body, tries, needs_responder=True)
    except NoResponders:
        raise Refused(
            "message groups need jetray, and this server does not answer on $JETRAY.>."
            " A plain consumer would not keep each key's messages in order"
        ) from None
