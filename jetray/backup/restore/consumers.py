"""Turns the consumers in a backup into those of the stream that is being restored.

Each config passes the same checks as a client's request to create it. No consumer resumes beyond
the stream's last sequence, whatever the backup says.
"""

from typing import Any

from msgspec import json

from jetray.backup.format.archive import ArchivedConsumer, ArchiveHead
from jetray.backup.format.limits import LARGEST_SEQ
from jetray.protocol.api import consumer_api, errors
from jetray.protocol.api.backup_api import FROM_NATS_SERVER, RESTORE_FAILED, RestoredConsumerState
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.stream_api import StreamConfig

_COPY_METADATA = ("_nats.src.stream", "_nats.mirror.stream")
_FILTER_FIELDS = ("filter_subject", "filter_subjects")
_NO_VALUES = (
    "it is a group with state, and the backup lacks its values, as any from nats-server does."
    " `jetray backup restore --skip-consumer` leaves it out"
)


def restored_consumers(
    head: ArchiveHead, stream: StreamConfig
) -> list[tuple[ConsumerConfig, RestoredConsumerState]]:
    """Each consumer's config on jetray, and where it resumes. Raises `ApiError`, naming it."""
    restored = []
    for name, consumer in head.consumers.items():
        config = with_replicas(consumer.config, stream.num_replicas, stream.retention)
        if config.get("sourcing") or config.get("direct"):
            if consumer.state.jetray_keyed is not None:
                raise RESTORE_FAILED(f"consumer {name!r} has values, and serves a source or mirror")
            # nats-server's own, for a source or mirror. jetray makes those itself, but until it
            # has, an interest stream would delete the messages that the copy has yet to read.
            if stream.retention != "interest" or config.get("direct"):
                continue
            config = _source_consumer_config(name, config)
        try:
            checked = _checked(name, config, stream)
        except ApiError as error:
            raise RESTORE_FAILED(f"consumer {name!r}: {error}") from None
        if checked.has_state and consumer.state.jetray_keyed is None:
            raise RESTORE_FAILED(f"consumer {name!r}: {_NO_VALUES}")
        if consumer.state.jetray_keyed is not None and not checked.has_state:
            raise RESTORE_FAILED(f"consumer {name!r} has values, and is not a group with state")
        restored.append((checked, _resume(consumer, head)))
    return restored


def with_replicas(config: dict[str, Any], count: int, retention: str) -> dict[str, Any]:
    """A consumer's config for a stream that now has `count` replicas."""
    own = config.get("num_replicas")
    if not isinstance(own, int) or own <= 0:
        return config
    return config | {"num_replicas": min(own, count) if retention == "limits" else count}


def is_source_consumer(config: dict[str, Any]) -> bool:
    """Whether a server made this consumer, for a stream that sources or mirrors its stream."""
    metadata = config.get("metadata")
    return isinstance(metadata, dict) and any(key in metadata for key in _COPY_METADATA)


def _source_consumer_config(name: str, config: dict[str, Any]) -> dict[str, Any]:
    """Build a pull consumer that keeps the same messages as nats-server's source consumer did."""
    metadata = config["metadata"] if is_source_consumer(config) else {}
    filters = {key: config[key] for key in _FILTER_FIELDS if key in config}
    marked = metadata | {FROM_NATS_SERVER: "true"}
    return {"durable_name": name, "ack_policy": "explicit", "metadata": marked, **filters}


def _checked(name: str, config: dict[str, Any], stream: StreamConfig) -> ConsumerConfig:
    body = json.encode({"stream_name": stream.name, "config": config})
    checked = consumer_api.validated_config(
        consumer_api.decode_create([stream.name, name], body, False), stream
    )
    if not checked.name:
        raise errors.BAD_REQUEST()
    return checked


def _resume(consumer: ArchivedConsumer, head: ArchiveHead) -> RestoredConsumerState:
    state = consumer.state
    cursor, again = min(state.delivered.stream_seq, head.state.last_seq), state.redelivered or {}
    pending = {
        seq: min(again.get(seq, 0), LARGEST_SEQ) + 1
        for seq in sorted(state.pending or ())
        if 0 < seq <= cursor
    }
    exhausted = [seq for seq in again if 0 < seq <= cursor and seq not in pending]
    floor_seq = min(state.ack_floor.stream_seq, cursor, *(seq - 1 for seq in list(pending)[:1]))
    delivery = min(state.delivered.consumer_seq, LARGEST_SEQ)
    floor_delivery = min(state.ack_floor.consumer_seq, delivery)
    parked = {seq: (each.key, each.reason) for seq, each in (state.jetray_parked or {}).items()}
    errors = {
        seq: each.error.encode() for seq, each in (state.jetray_parked or {}).items() if each.error
    }
    return RestoredConsumerState(
        cursor, delivery, floor_seq, floor_delivery, pending, exhausted, parked, errors
    )
