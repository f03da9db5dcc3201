"""The leader's handlers for streams that are being restored.

Such a stream is *staged*: it is kept under another account, with no subjects and no limits, until
one update gives it its own. A staged stream whose gateway falls silent is deleted.
"""

from msgspec import msgpack
from msgspec.structs import replace

from jetray.backup.format.limits import GATEWAY_TIMEOUT_S
from jetray.meta.api.streams import StreamApi
from jetray.meta.catalog import queries
from jetray.meta.catalog.catalog import Asset
from jetray.meta.placement.context import MetaContext
from jetray.meta.placement.reconciler import PlacementReconciler
from jetray.protocol.api.backup_api import RESTORE_FAILED, RESTORE_NAME_IN_USE, staging_account
from jetray.protocol.api.stream_api import StreamConfig, decode_update
from jetray.protocol.api.stream_sources import StreamSource, sources_form_cycle
from jetray.wire.api_bodies import AssetLocation, RestoreCommit
from jetray.wire.api_call import ApiCall, Fields, Permission, Retry
from jetray.wire.gateway import ApiRequest
from jetray.wire.stream_spec import StreamSpec


class RestoreApi:
    """Handles the steps of a restore: check, begin, renew, and commit or abort."""

    def __init__(
        self, context: MetaContext, reconciler: PlacementReconciler, streams: StreamApi
    ) -> None:
        self._replica = context.replica
        self._catalog = context.catalog
        self._reconciler = reconciler
        self._streams = streams
        staged = (each for each in self._catalog.assets.values() if _is_staged(each))
        self._renewed_s = {each.raft_group: self._replica.now.mono_s for each in staged}

    def expire(self) -> None:
        """Delete each staged stream whose gateway has stopped renewing it."""
        for group, renewed_s in list(self._renewed_s.items()):
            if renewed_s + GATEWAY_TIMEOUT_S <= self._replica.now.mono_s:
                self._drop(group)

    @ApiCall("RESTORE.CHECK", Permission.INTERNAL, Retry.NEVER)
    def check(self, request: ApiRequest) -> Fields:
        name, fingerprint = request.names
        existing = self._catalog.stream(request.account, name)
        if existing and existing.spec.restored_from == fingerprint:
            return {"jetray_restored": True}
        self._streams.nodes_for(self._admitted_config(request))
        return {"jetray_restored": False}

    @ApiCall("RESTORE.BEGIN", Permission.INTERNAL, Retry.NEVER)
    def begin(self, request: ApiRequest) -> AssetLocation:
        """Create the staged stream. This ends any earlier attempt, which may be abandoned."""
        config, hidden = self._admitted_config(request), staging_account(request.account)
        if earlier := self._catalog.stream(hidden, config.name):
            self._drop(earlier.raft_group)
        quota = request.quota
        limited = max(quota.max_streams, quota.max_storage, quota.max_memory) >= 0
        if limited and self._catalog.stream_count(hidden):  # which its quota does not count
            raise RESTORE_FAILED("an account with limits restores one stream at a time")
        now = self._replica.now
        spec = StreamSpec(request.account, _unbounded(config), now.wall_ns, staged=True)
        asset = self._streams.place_new(hidden, spec, self._streams.nodes_for(config))
        self._renewed_s[asset.raft_group] = now.mono_s
        return queries.location_of(asset)

    @ApiCall("RESTORE.RENEW", Permission.INTERNAL, Retry.NEVER)
    def renew(self, request: ApiRequest) -> Fields:
        self._renewed_s[self._staged_stream(request).raft_group] = self._replica.now.mono_s
        return {}

    @ApiCall("RESTORE.COMMIT", Permission.INTERNAL, Retry.NEVER)
    def commit(self, request: ApiRequest) -> AssetLocation:
        done = self._catalog.stream(request.account, request.names[0])
        if done is not None and done.raft_group == request.names[1]:
            return queries.location_of(done)
        commit = msgpack.decode(request.body, type=RestoreCommit)
        asset = self._staged_stream(request)
        config = self._admitted_config(replace(request, body=commit.config))
        del self._renewed_s[asset.raft_group]
        spec = replace(asset.spec, config=config, staged=False)
        spec = replace(spec, restored_from=commit.fingerprint, predecessors=commit.predecessors)
        return queries.location_of(self._streams.set_spec(asset, spec))

    @ApiCall("RESTORE.ABORT", Permission.INTERNAL, Retry.NEVER)
    def abort(self, request: ApiRequest) -> Fields:
        if request.names[1] in self._renewed_s:
            self._drop(request.names[1])
        return {}

    def _admitted_config(self, request: ApiRequest) -> StreamConfig:
        config = decode_update(request.names[0], request.body)
        if self._catalog.stream(request.account, config.name) is not None:
            raise RESTORE_NAME_IN_USE()

        def origins_of(name: str) -> tuple[StreamSource, ...]:
            asset = self._catalog.stream(request.account, name)
            return asset.spec.config.origins if asset else ()

        if sources_form_cycle(config.name, config.origins, origins_of):
            raise RESTORE_FAILED("its sources would form a cycle with those of another stream")
        self._streams.admit(request.account, config, request.quota)
        return config

    def _staged_stream(self, request: ApiRequest) -> Asset:
        asset = self._catalog.stream(staging_account(request.account), request.names[0])
        if asset is None or asset.raft_group != request.names[1]:
            raise RESTORE_FAILED("another restore of this stream has begun, or this one timed out")
        return asset

    def _drop(self, group: str) -> None:
        del self._renewed_s[group]
        if group in self._catalog.assets:
            self._reconciler.drop(self._catalog.assets[group])


def _is_staged(asset: Asset) -> bool:
    return asset.is_stream and asset.spec.staged


def _unbounded(config: StreamConfig) -> StreamConfig:
    """Keep only the settings that decide how and where messages are stored."""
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
