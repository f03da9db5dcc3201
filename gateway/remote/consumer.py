"""Creates and deletes the consumer through which a stream on another server is read.

An origin with limits retention gets an ephemeral consumer, which starts after the source's cursor.
A WorkQueue or interest origin gets a durable one, which is reset to its first unacknowledged
message.
"""

from typing import Any

from jetray.gateway.remote.client import RawClient, RemoteError, api_request
from jetray.protocol.api import errors
from jetray.protocol.api.api_json import format_time
from jetray.protocol.subjects import covers
from jetray.wire.sources import SourceFetch

Json = dict[str, Any]

_SECOND_NS = 10**9
_INACTIVE_NS = 30 * _SECOND_NS
_EPHEMERAL = {"ack_policy": "none", "num_replicas": 1, "mem_storage": True}
_DURABLE = {"ack_policy": "explicit", "ack_wait": 3600 * _SECOND_NS, "max_ack_pending": -1}
_GONE = (errors.STREAM_NOT_FOUND, errors.CONSUMER_NOT_FOUND)
_SEVERAL_FILTERS = (2, 10)  # the nats-server that has `filter_subjects`; older ones ignore it
_RESET = (2, 14)  # the nats-server that can reset a consumer


async def open_consumer(client: RawClient, origin: Json, fetch: SourceFetch, after: int) -> Json:
    """Create or reset the consumer, and return its info. `origin` is the stream's config.

    On a server before 2.10, the consumer may deliver more than the filters of `fetch` allow.
    """
    stream, durable = origin["name"], origin["retention"] != "limits"
    config = _filters(client, origin, fetch.filters) | _start(fetch, after, durable)
    if not durable:
        most_ns = origin.get("consumer_limits", {}).get("inactive_threshold") or _INACTIVE_NS
        config |= _EPHEMERAL | {"inactive_threshold": min(most_ns, _INACTIVE_NS)}
        request = {"stream_name": stream, "config": config}
        return await api_request(client, f"CONSUMER.CREATE.{stream}", request)
    name = fetch.consumer.name
    config |= _DURABLE | {"metadata": fetch.consumer.metadata}
    if client.is_older_than(*_RESET):
        return await _recreate(client, origin, name, config)
    await _create(client, stream, name, config)
    return await api_request(client, f"CONSUMER.RESET.{stream}.{name}")


async def delete_durable(client: RawClient, stream: str, name: str) -> None:
    await _delete(client, stream, name)
    if client.is_older_than(*_RESET):
        await _delete(client, stream, _placeholder_name(name))


async def _recreate(client: RawClient, origin: Json, name: str, config: Json) -> Json:
    """Reset a durable consumer by deleting and creating it.

    An interest stream would drop its messages in between, so a placeholder consumer keeps them.
    """
    stream, interest = origin["name"], origin["retention"] == "interest"
    request = f"CONSUMER.INFO.{stream}.{name}"
    if await api_request(client, request, absent=[errors.CONSUMER_NOT_FOUND]):
        if interest:
            await _create(client, stream, _placeholder_name(name), config)
        await _delete(client, stream, name)
    consumer = await _create(client, stream, name, config)
    if interest:
        await _delete(client, stream, _placeholder_name(name))
    return consumer


def _placeholder_name(name: str) -> str:
    return f"{name}_SPARE"


async def _create(client: RawClient, stream: str, name: str, config: Json) -> Json:
    request = {"stream_name": stream, "config": config | {"durable_name": name}}
    return await api_request(client, f"CONSUMER.CREATE.{stream}.{name}", request)


async def _delete(client: RawClient, stream: str, name: str) -> None:
    await api_request(client, f"CONSUMER.DELETE.{stream}.{name}", absent=_GONE)


def _filters(client: RawClient, origin: Json, filters: list[bytes]) -> Json:
    """Return the filter fields of the consumer's config, as far as the server supports them."""
    if not filters:
        return {}
    if not client.is_older_than(*_SEVERAL_FILTERS):
        return {"filter_subjects": [text.decode() for text in filters]}
    # Such a server takes one filter, and only within the stream's subjects.
    within = any(covers(subject.encode(), filters[0]) for subject in origin.get("subjects", ()))
    work_queue = origin["retention"] == "workqueue"
    if len(filters) == 1 and (within or work_queue):
        return {"filter_subject": filters[0].decode()}
    if work_queue:
        raise RemoteError(
            "a WorkQueue on a server before 2.10 takes one filter for each source:"
            " make a source of each filter"
        )
    return {}


def _start(fetch: SourceFetch, after: int, durable: bool) -> Json:
    """Return the deliver policy. A durable's config cannot change, so it keeps the first start."""
    if fetch.start_seq or (after and not durable):
        first_seq = fetch.start_seq if durable else after + 1
        return {"deliver_policy": "by_start_sequence", "opt_start_seq": first_seq}
    if fetch.start_ns is not None and (durable or fetch.cursor is None):
        return {"deliver_policy": "by_start_time", "opt_start_time": format_time(fetch.start_ns)}
    return {}
