"""The leader's decisions on streams that are being restored.

Such a stream is *staged*: it is kept under another account, with no subjects and no limits, until
one update gives it its own. One whose gateway falls silent is deleted.
"""

from msgspec import msgpack
from msgspec.structs import replace

from jetray.backup.limits import ORPHAN_S
from jetray.meta import queries
from jetray.meta.catalog import Asset
from jetray.meta.draft import Draft
from jetray.meta.queries import Fields
from jetray.meta.reconciler import Reconciler
from jetray.meta.streams import Streams
from jetray.protocol.backup_api import RESTORE_FAILED, RESTORE_NAME_IN_USE, Commit, staging_account
from jetray.protocol.stream_api import StreamConfig, StreamSpec, decode_spec, decode_update
from jetray.protocol.stream_sources import StreamSource, feeds_itself
from jetray.protocol.traffic import Request
from jetray.replica.machine import Port


class Restores:
    """Requests name the stream and then its group, or for a dry run the backup's fingerprint."""

    def __init__(self, port: Port, draft: Draft, reconciler: Reconciler, streams: Streams) -> None:
        self._port = port
        self._catalog = draft.catalog
        self._reconciler = reconciler
        self._streams = streams
        self._heard_s = {
            group: port.now.mono_s
            for group, asset in draft.catalog.assets.items()
            if _staged(asset)
        }
        self.handlers = {
            "RESTORE.CHECK": self._check,
            "RESTORE.BEGIN": self._begin,
            "RESTORE.RENEW": self._renew,
            "RESTORE.COMMIT": self._commit,
            "RESTORE.ABORT": self._abort,
        }

    def expire(self) -> None:
        for group, heard_s in list(self._heard_s.items()):
            if heard_s + ORPHAN_S <= self._port.now.mono_s:
                self._drop(group)

    def _check(self, request: Request) -> Fields:
        name, fingerprint = request.names
        existing = self._catalog.stream(request.account, name)
        if existing and decode_spec(existing.assignment.spec).restored_from == fingerprint:
            return {"jetray_restored": True}
        self._streams.check_placement(self._admitted(request))
        return {"jetray_restored": False}

    def _begin(self, request: Request) -> Fields:
        """It ends any earlier attempt, which its client may have abandoned."""
        config, hidden = self._admitted(request), staging_account(request.account)
        if earlier := self._catalog.stream(hidden, config.name):
            self._drop(earlier.group)
        quota = request.quota
        limited = max(quota.max_streams, quota.max_storage, quota.max_memory) >= 0
        if limited and self._catalog.stream_count(hidden):  # which its quota does not count
            raise RESTORE_FAILED("an account with limits restores one stream at a time")
        spec = StreamSpec(request.account, _unbounded(config), self._port.now.wall_ns, staged=True)
        asset = self._streams.found(hidden, spec)
        self._heard_s[asset.group] = self._port.now.mono_s
        return queries.located(asset)

    def _renew(self, request: Request) -> Fields:
        self._heard_s[self._own(request).group] = self._port.now.mono_s
        return {}

    def _commit(self, request: Request) -> Fields:
        done = self._catalog.stream(request.account, request.names[0])
        if done is not None and done.group == request.names[1]:
            return queries.located(done)
        commit = msgpack.decode(request.body, type=Commit)
        asset, config = self._own(request), self._admitted(replace(request, body=commit.config))
        del self._heard_s[asset.group]
        spec = replace(
            decode_spec(asset.assignment.spec),
            config=config,
            staged=False,
            restored_from=commit.fingerprint,
            predecessors=commit.predecessors,
        )
        return queries.located(self._streams.respecify(asset, spec))

    def _abort(self, request: Request) -> Fields:
        if request.names[1] in self._heard_s:
            self._drop(request.names[1])
        return {}

    def _admitted(self, request: Request) -> StreamConfig:
        config = decode_update(request.names[0], request.body)
        if self._catalog.stream(request.account, config.name) is not None:
            raise RESTORE_NAME_IN_USE()

        def origins_of(name: str) -> tuple[StreamSource, ...]:
            asset = self._catalog.stream(request.account, name)
            return decode_spec(asset.assignment.spec).config.origins if asset else ()

        if feeds_itself(config.name, config.origins, origins_of):
            raise RESTORE_FAILED("its sources would form a cycle with those of another stream")
        self._streams.admit(request.account, config, request.quota)
        return config

    def _own(self, request: Request) -> Asset:
        asset = self._catalog.stream(staging_account(request.account), request.names[0])
        if asset is None or asset.group != request.names[1]:
            raise RESTORE_FAILED("another restore of this stream has begun, or this one timed out")
        return asset

    def _drop(self, group: str) -> None:
        del self._heard_s[group]
        if group in self._catalog.assets:
            self._reconciler.drop(self._catalog.assets[group])


def _staged(asset: Asset) -> bool:
    return asset.assignment.kind == "stream" and decode_spec(asset.assignment.spec).staged


def _unbounded(config: StreamConfig) -> StreamConfig:
    """Keeps only what decides how and where messages are stored."""
    return StreamConfig(
        name=config.name,
        storage=config.storage,
        num_replicas=config.num_replicas,
        placement=config.placement,
        duplicate_window=config.duplicate_window,
        compression=config.compression,
        allow_msg_ttl=config.allow_msg_ttl,
        allow_msg_schedules=config.allow_msg_schedules,
    )
