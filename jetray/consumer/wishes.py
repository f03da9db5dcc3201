"""Reading the body of a pull request, and judging it against the consumer's config."""

import re
from typing import Annotated

from msgspec import DecodeError, Meta, json
from msgspec.structs import replace

from jetray.consumer import statuses
from jetray.consumer.limits import PULL_BYTES
from jetray.protocol.api_json import Int64, Strict, decode_request
from jetray.protocol.consumer_api import ConsumerConfig
from jetray.protocol.durations import format_duration
from jetray.protocol.errors import ApiError
from jetray.protocol.group_api import LONGEST_RUN, MEMBER_CHARACTERS

_NUMBER = re.compile(rb"[+-]?[0-9]{1,18}")
_LOWEST_PRIORITY = 9


class Wish(Strict, frozen=True, gc=False):
    batch: Int64 = 1
    max_bytes: Int64 = 0
    expires: Int64 = 0
    no_wait: bool = False
    idle_heartbeat: Int64 = 0
    group: str = ""
    min_pending: Int64 = 0
    min_ack_pending: Int64 = 0
    id: str = ""
    priority: Int64 = 0
    jetray_member: Annotated[str, Meta(max_length=MEMBER_CHARACTERS)] = ""
    jetray_run: Annotated[int, Meta(ge=1, le=LONGEST_RUN)] = 1
    jetray_supervised: bool = False


_decode = json.Decoder(Wish).decode


def read_wish(body: bytes, config: ConsumerConfig) -> Wish | bytes:
    """What is asked for, or the status that refuses it."""
    if config.deliver_subject:
        return statuses.PUSH_BASED
    if len(body) > PULL_BYTES:
        return statuses.bad_request(f"a pull request may have at most {PULL_BYTES} bytes")
    try:
        wish = _parse(body.strip())
    except ApiError as error:
        return statuses.bad_request(error.body.description)
    if wish.batch < 1 or wish.max_bytes < 0:
        wish = replace(wish, batch=max(wish.batch, 1), max_bytes=max(wish.max_bytes, 0))
    return _objection(wish, config) or wish


def _parse(body: bytes) -> Wish:
    if not body.startswith(b"{"):
        return Wish(int(body)) if _NUMBER.fullmatch(body) else Wish()
    try:
        return _decode(body)
    except (DecodeError, UnicodeError, RecursionError):
        # Slower, but it takes every spelling, and words the fault.
        return decode_request(body, Wish, ignore_unknown=True)


def _objection(wish: Wish, config: ConsumerConfig) -> bytes | None:
    policy = config.priority_policy
    if wish.idle_heartbeat > 0 and 2 * wish.idle_heartbeat > wish.expires:
        return statuses.bad_request("heartbeat value too large")
    if 0 < config.max_batch < wish.batch:
        return statuses.exceeded("MaxRequestBatch", config.max_batch)
    if 0 < config.max_expires < wish.expires:
        return statuses.exceeded("MaxRequestExpires", format_duration(config.max_expires))
    if 0 < config.max_bytes < wish.max_bytes:
        return statuses.exceeded("MaxRequestMaxBytes", config.max_bytes)
    if (wish.min_pending or wish.min_ack_pending) and policy != "overflow":
        return statuses.bad_request("Not a Overflow Priority consumer")
    if wish.id and policy != "pinned_client":
        return statuses.bad_request("Not a Pinned Client Priority consumer")
    if not 0 <= wish.priority <= _LOWEST_PRIORITY:
        return statuses.bad_request(f"Priority must be between 0 and {_LOWEST_PRIORITY}")
    if policy and not wish.group:
        return statuses.bad_request("Priority Group missing")
    if policy and wish.group not in config.priority_groups:
        return statuses.bad_request("Invalid Priority Group")
    return None
