"""Parses the body of a pull request, and checks it against the consumer's config.

A bad request gives the status that refuses it, and never an exception.
"""

import re
from typing import Annotated

from msgspec import DecodeError, Meta, json
from msgspec.structs import replace

from jetray.consumer import statuses
from jetray.consumer.limits import PULL_BYTES
from jetray.protocol.api.api_json import Int64, Strict, decode_request
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.group_api import MAX_LEASE_BATCH, MEMBER_CHARACTERS
from jetray.protocol.durations import format_duration

_NUMBER = re.compile(rb"[+-]?[0-9]{1,18}")
_LOWEST_PRIORITY = 9


class PullRequest(Strict, frozen=True, gc=False):
    """The body of `$JS.API.CONSUMER.MSG.NEXT`. Durations are in nanoseconds."""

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
    jetray_run: Annotated[int, Meta(ge=1, le=MAX_LEASE_BATCH)] = 1
    jetray_supervised: bool = False


_decode = json.Decoder(PullRequest).decode


def parse_pull_request(body: bytes, config: ConsumerConfig) -> PullRequest | bytes:
    """Return the request, or the header block of the status that refuses it."""
    if len(body) > PULL_BYTES:
        return statuses.bad_request(f"a pull request may have at most {PULL_BYTES} bytes")
    try:
        request = _parse(body.strip())
    except ApiError as error:
        return statuses.bad_request(error.body.description)
    if request.batch < 1 or request.max_bytes < 0:
        request = replace(request, batch=max(request.batch, 1), max_bytes=max(request.max_bytes, 0))
    return _refusal(request, config) or request


def _parse(body: bytes) -> PullRequest:
    if not body.startswith(b"{"):
        return PullRequest(int(body)) if _NUMBER.fullmatch(body) else PullRequest()
    try:
        return _decode(body)
    except (DecodeError, UnicodeError, RecursionError):
        # Slower, but it accepts all that Go's decoder does, and gives nats-server's error text.
        return decode_request(body, PullRequest, ignore_unknown=True)


def _refusal(request: PullRequest, config: ConsumerConfig) -> bytes | None:
    policy = config.priority_policy
    if request.idle_heartbeat > 0 and 2 * request.idle_heartbeat > request.expires:
        return statuses.bad_request("heartbeat value too large")
    if 0 < config.max_batch < request.batch:
        return statuses.exceeded("MaxRequestBatch", config.max_batch)
    if 0 < config.max_expires < request.expires:
        return statuses.exceeded("MaxRequestExpires", format_duration(config.max_expires))
    if 0 < config.max_bytes < request.max_bytes:
        return statuses.exceeded("MaxRequestMaxBytes", config.max_bytes)
    if (request.min_pending or request.min_ack_pending) and policy != "overflow":
        return statuses.bad_request("Not a Overflow Priority consumer")
    if request.id and policy != "pinned_client":
        return statuses.bad_request("Not a Pinned Client Priority consumer")
    if not 0 <= request.priority <= _LOWEST_PRIORITY:
        return statuses.bad_request(f"Priority must be between 0 and {_LOWEST_PRIORITY}")
    if policy and not request.group:
        return statuses.bad_request("Priority Group missing")
    if policy and request.group not in config.priority_groups:
        return statuses.bad_request("Invalid Priority Group")
    return None
