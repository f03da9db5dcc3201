"""The consumers that stand for sources and mirrors on a WorkQueue or interest stream (ADR-60).

Nobody pulls from one. It claims its messages like any consumer, and the stream's leader says for
it which are done.
"""

from collections.abc import Mapping

from msgspec import json
from msgspec.structs import replace

from jetray.protocol.backup_api import FROM_NATS_SERVER
from jetray.protocol.traffic import Request
from jetray.replica.machine import Port
from jetray.stream.bitmaps import between, pack
from jetray.stream.contents import Contents
from jetray.stream.feed_registry import Acked, Advance, Registry
from jetray.stream.feed_requests import FeedRequests
from jetray.stream.feed_writer import FeedWriter

_ABOVE_ANY_EPOCH = 1 << 62  # so that the idle consumer's own reports never count
_COPY_NAMES = ("_nats.src.stream", "_nats.mirror.stream")


class Holds:
    def __init__(
        self,
        port: Port,
        contents: Contents,
        registry: Registry,
        writer: FeedWriter,
        requests: FeedRequests,
    ) -> None:
        self._port = port
        self._contents = contents
        self._registry = registry
        self._writer = writer
        self._requests = requests
        self._released: dict[str, tuple[str, int]] = {}  # by name: its group, and up to where

    def hold(self, name: str, config: Mapping[str, object]) -> bool:
        """Create the consumer if it is absent. True once that has applied."""
        if name not in self._writer.puts:
            spec = self._contents.spec
            body = json.encode({"stream_name": spec.config.name, "config": config})
            names = [spec.config.name, name]
            self._requests.create(Request(0, "CONSUMER.CREATE", spec.account, names, body))
            self._drop_restored(name)
        put = self._writer.puts[name]
        if put.config.inactive_threshold:
            # It came from the stream's `consumer_limits`, and this consumer is never active.
            self._writer.put(replace(put, config=replace(put.config, inactive_threshold=0)))
        return put.group in self._registry.members

    def release(self, name: str, upto: int) -> None:
        """All that the consumer matches up to this sequence is done."""
        put, contents = self._writer.puts[name], self._contents
        group, done = self._released.get(name, ("", 0))
        done = done if group == put.group else 0
        if upto <= done:
            return
        self._released[name] = put.group, upto
        if contents.config.retention == "interest":
            version = _ABOVE_ANY_EPOCH + self._port.epoch, upto
            self._writer.propose(Advance(put.group, version, upto, b"", contents.slice_size))
            return
        span = between(contents.live, done, upto)
        for part in contents.slices(contents.select(put.config.filters, span)):
            self._writer.propose(Acked(pack(part)))

    def let_go(self, name: str) -> None:
        self._released.pop(name, None)
        if name in self._writer.puts:
            self._writer.drop(name)

    def _drop_restored(self, name: str) -> None:
        """Delete the consumer from nats-server's backup that stood for the same copy."""
        own = self._writer.puts[name].config
        for other in [put.config for put in self._writer.puts.values()]:
            if (
                FROM_NATS_SERVER in other.metadata
                and set(other.filters) - {b">"} == set(own.filters)
                and all(other.metadata.get(key) == own.metadata.get(key) for key in _COPY_NAMES)
            ):
                self._writer.drop(other.name)
