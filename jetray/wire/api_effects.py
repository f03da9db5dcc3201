"""What an API call makes the server do on a user's behalf, for the gateway to check.

A config field that publishes, subscribes or reads somewhere must be named in this module.
`tests/gateway/api/test_call_table.py` fails for a new text field until it has been classified.
"""

import re
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from jetray.protocol.api.api_json import decode_valid_fields
from jetray.protocol.api.consumer_api import ConsumerConfig, CreateRequest
from jetray.protocol.api.stream_api import StreamConfig

_ONE_TOKEN = re.compile(rb"\$\d+|\{\{ *(wildcard|partition|random) *\([^.]*\) *\}\}", re.IGNORECASE)


class Effects(Struct, frozen=True, kw_only=True):
    """The subjects and streams that a call would reach, beyond its own subject."""

    publishes: Sequence[bytes] = ()
    """Filters that the server would publish to. The user must be allowed to publish to them."""
    publishes_as: Sequence[str] = ()
    """Streams on whose subjects the server would publish."""
    delivers_to: bytes = b""
    """A subject that the server would send messages to. The user's own inbox is allowed too."""
    subscribes: Sequence[bytes] = ()
    """Filters that the server would listen to. No part of them may be denied to the user."""
    reads: Sequence[str] = ()
    """Streams whose messages or subjects the user would see. Their subjects are checked alike."""


EffectsCheck = Callable[[list[str], bytes], Effects]
"""Gives a call's effects, from the names in its subject and its body. It must not raise."""


def reads_stream(names: list[str], body: bytes) -> Effects:
    """The permission of a call that shows messages or subjects of the stream that it names."""
    return Effects(reads=names[:1])


def creates_stream(names: list[str], body: bytes) -> Effects:
    return stream_config_effects(names[0], decode_valid_fields(body, StreamConfig))


def updates_stream(names: list[str], body: bytes) -> Effects:
    """An update also reads the stream, since it could republish what the stream stores."""
    effects = creates_stream(names, body)
    return replace(effects, reads=[names[0], *effects.reads])


def creates_consumer(names: list[str], body: bytes) -> Effects:
    config = decode_valid_fields(body, CreateRequest).config
    return replace(consumer_config_effects(config), reads=names[:1])


def stream_config_effects(stream: str, config: StreamConfig) -> Effects:
    """What a stream with this config would listen to, copy from and republish to."""
    subscribes = [each.encode() for each in config.subjects or [stream]]
    publishes, reads = [], []
    for source in filter(None, [config.mirror, *config.sources]):
        api = source.external.api if source.external else ""
        # In NATS, a source is a consumer of its origin.
        publishes.append(f"{api or '$JS.API'}.CONSUMER.CREATE.{source.name}.>".encode())
        if api:
            subscribes.append(b">")  # nobody here knows what a remote stream holds
        else:
            reads.append(source.name)
    if config.republish:
        publishes.append(_result_filter(config.republish.dest.encode() or b">"))
    return Effects(publishes=publishes, subscribes=subscribes, reads=reads)


def consumer_config_effects(config: ConsumerConfig) -> Effects:
    """Where a consumer with this config would send its deliveries and its dead letters."""
    return Effects(publishes=[config.dead_letter], delivers_to=config.deliver_subject.encode())


def _result_filter(destination: bytes) -> bytes:
    """A filter that matches every result of a subject transform, which need not be valid."""
    tokens = []
    for token in destination.split(b"."):
        if _ONE_TOKEN.fullmatch(token):
            tokens.append(b"*")
        elif b"{{" in token:
            return b".".join([*tokens, b">"])
        else:
            tokens.append(token)
    return b".".join(tokens)
