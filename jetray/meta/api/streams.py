"""The leader's handlers for creating, changing, moving and deleting streams.

No two streams of one account share a name or a subject, and a refused request changes no stream.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import msgpack
from msgspec.structs import replace

from jetray.meta.catalog import queries
from jetray.meta.catalog.catalog import Asset, MoveOrigin
from jetray.meta.placement.context import MetaContext
from jetray.meta.placement.placer import node_count
from jetray.meta.placement.reconciler import PlacementReconciler
from jetray.meta.placement.room import NO_NEED, Need
from jetray.protocol.api import errors, stream_api
from jetray.protocol.api.api_json import decode_request
from jetray.protocol.api.cluster_api import MoveRequest, PeerRequest
from jetray.protocol.api.deletion import is_forced
from jetray.protocol.api.stream_api import Placement, StreamConfig
from jetray.protocol.subject_owners import SubjectOwners
from jetray.wire.api_bodies import AssetLocation
from jetray.wire.api_call import ApiCall, Permission, Retry
from jetray.wire.api_effects import creates_stream, updates_stream
from jetray.wire.gateway import ApiRequest, Quota
from jetray.wire.stream_spec import StreamSpec, encode_spec


class StreamApi:
    """Checks requests about streams against limits and placement, and records those that pass."""

    def __init__(self, context: MetaContext, reconciler: PlacementReconciler) -> None:
        # The tags of the last placement that was refused, and when.
        self.refused_placements: dict[tuple[str, ...], float] = {}
        self._context = context
        self._catalog = context.catalog
        self._placer = context.placer
        self._room = context.room
        self._reconciler = reconciler
        self._subject_owners = SubjectOwners()
        self._reserved: Counter[tuple[str, str]] = Counter()  # bytes, by account and storage
        for asset in self._catalog.assets.values():
            if asset.is_stream:
                self._reserve(asset)

    @ApiCall("$JS.API.STREAM.CREATE.<stream>", creates_stream, Retry.NEVER)
    def create(self, request: ApiRequest) -> AssetLocation:
        account, name = request.account, request.names[0]
        config = self._with_origins(account, stream_api.decode_create(name, request.body))
        existing = self._catalog.stream(account, name)
        if existing is not None:
            if existing.spec.config != config:
                raise errors.STREAM_NAME_IN_USE()
            return queries.location_of(existing)
        stream_api.check_metadata(config, None)
        self.admit(account, config, request.quota)
        spec = StreamSpec(account, config, self._context.replica.now.wall_ns)
        asset = self.place_new(account, spec, self._nodes_for_new(config))
        return queries.location_of(asset, changed=True)

    def admit(self, account: str, config: StreamConfig, quota: Quota) -> None:
        """Refuse a new stream that clashes with the account's others, or with its limits."""
        self._check_overlap(account, config, "")
        count = self._catalog.stream_count(account)
        if count >= self._context.limits.max_streams or 0 <= quota.max_streams <= count:
            raise errors.MAXIMUM_STREAMS()
        self._check_quota(account, config, quota, None)
        self._check_catalog_space(config, None)

    def _nodes_for_new(self, config: StreamConfig) -> list[str]:
        """Choose a new stream's nodes, or refuse it if too few can reserve its `max_bytes`."""
        if node_count(self._catalog) == 1:
            self._check_reservation(self._catalog.nodes, config, 0)
        elif config.max_bytes > 0:
            need = Need(config.storage == "memory", config.max_bytes)
            return self._choose_nodes([], config.num_replicas, config.placement, need)
        return self.nodes_for(config)

    def nodes_for(self, config: StreamConfig) -> list[str]:
        """Choose nodes that suit a stream. Those without room for it are the last choice.

        A restore asks for no more than this, so that no backup is refused for its `max_bytes`.
        """
        count, placement, max_bytes = config.num_replicas, config.placement, config.max_bytes
        wanted = Need(config.storage == "memory", max(max_bytes, 1), reserves=max_bytes > 0)
        with_room = self._placer.candidates(placement, need=wanted)
        if len(with_room) >= count:
            return self._placer.grow([], count, with_room)
        return self._choose_nodes([], count, placement, NO_NEED)

    def _check_reservation(
        self, nodes: Iterable[str], config: StreamConfig, old_bytes: int
    ) -> None:
        """Refuse a `max_bytes` that has risen from `old_bytes` by more than these nodes allow."""
        more = Need(config.storage == "memory", config.max_bytes - max(old_bytes, 0))
        if not all(self._room.can_reserve(node, more) for node in nodes):
            raise errors.MEMORY_EXCEEDED() if more.in_memory else errors.STORAGE_EXCEEDED()

    def place_new(self, account: str, spec: StreamSpec, nodes: Sequence[str]) -> Asset:
        """Place a new stream on these nodes, and list it under `account`."""
        config, nodes = spec.config, sorted(nodes)
        turn = self._catalog.stream_count(account) % len(nodes)  # so that leaders spread too
        proposed, nodes = self._context.proposed, nodes[turn:] + nodes[:turn]
        group, in_memory = proposed.new_stream_group(), config.storage == "memory"
        asset = proposed.new_asset(group, "stream", nodes, encode_spec(spec), in_memory)
        asset = replace(asset, account=account, name=config.name)
        proposed.put(asset)
        self._reserve(asset)
        return asset

    def set_spec(self, asset: Asset, spec: StreamSpec) -> Asset:
        """Give a stream another spec, and list it under that spec's account."""
        self._release(asset)
        asset = replace(asset, account=spec.account)
        asset = self._context.proposed.with_spec(asset, encode_spec(spec))
        self._reserve(asset)
        return self._reconciler.reconcile(asset)

    @ApiCall("$JS.API.STREAM.UPDATE.<stream>", updates_stream, Retry.NEVER)
    def update(self, request: ApiRequest) -> AssetLocation:
        wanted = stream_api.decode_update(request.names[0], request.body)
        asset = queries.find_stream(self._catalog, request.account, request.names[0])
        old = asset.spec.config
        config = stream_api.validated_update(old, self._with_origins(asset.account, wanted))
        self._check_overlap(asset.account, config, asset.raft_group)
        self._check_quota(asset.account, config, request.quota, old)
        self._check_keyed_state(asset, config, request.quota)
        self._check_catalog_space(config, old)
        placement, count = config.placement, config.num_replicas
        scaled = count != old.num_replicas
        moved = placement is not None and placement != old.placement
        if scaled and moved:
            raise errors.MOVE_AND_SCALE()
        if scaled and asset.moved_from is not None and asset.moved_from.replicas == asset.replicas:
            raise errors.MOVE_IN_PROGRESS()
        nodes: Sequence[str] = asset.target
        need = self._room.need_of(asset, config.max_bytes)
        if config.max_bytes > max(old.max_bytes, 0):
            need = Need(need.in_memory, max(config.max_bytes, need.size_bytes))
        if moved:
            staying = [node for node in nodes if self._placer.suits(node, placement)]
            nodes = self._choose_nodes(staying, count, placement, need)
        elif count > old.num_replicas:
            nodes = self._choose_nodes(nodes, count, placement, need)
        elif scaled:
            # The gateway names the leader's node, which is best left where it is.
            nodes = self._placer.shrink(nodes, count, [*request.names[1:], *asset.voters])
        self._check_reservation(set(nodes) & set(asset.target), config, old.max_bytes)
        return self._change(asset, config, nodes)

    @ApiCall("$JS.API.STREAM.DELETE.<stream>", Permission.USER, Retry.NEVER)
    def delete(self, request: ApiRequest) -> AssetLocation:
        """Delete a stream. Further `names` are the Raft groups whose outboxes are drained."""
        asset = queries.find_stream(self._catalog, request.account, request.names[0])
        if not is_forced(request.body):
            groups = {each.name: each.raft_group for each in self._catalog.groups_with_state(asset)}
            if not set(groups.values()) <= set(request.names[1:]):
                return replace(queries.location_of(asset), undrained=groups)
        self._release(asset)
        self._reconciler.drop(asset)
        return queries.location_of(asset, changed=True)

    @ApiCall("$JS.API.STREAM.CANCEL_MOVE.<stream>", Permission.USER, Retry.NEVER)
    def cancel_move(self, request: ApiRequest) -> AssetLocation:
        asset = queries.find_stream(self._catalog, request.account, request.names[0])
        origin = asset.moved_from
        if origin is None:
            raise errors.RECONFIGURE_NOT_IN_PROGRESS()
        config = replace(
            asset.spec.config, num_replicas=origin.replicas, placement=origin.placement
        )
        return self._change(asset, config, origin.nodes)

    @ApiCall(
        "$JS.API.STREAM.PEER.REMOVE.<stream>",
        Permission.USER,
        Retry.NEVER,
        response="stream_remove_peer",
    )
    def remove_peer(self, request: ApiRequest) -> AssetLocation:
        """Move a stream off one node. As in an evacuation, the peer stays while it is needed."""
        peer = _peer_named(request)
        asset = queries.find_stream(self._catalog, request.account, request.names[0])
        return self._change(asset, asset.spec.config, self._target_without_peer(asset, peer))

    @ApiCall(
        "$JS.API.CONSUMER.PEER.REMOVE.<stream>.<consumer>",
        Permission.USER,
        Retry.NEVER,
        response="consumer_remove_peer",
    )
    def remove_consumer_peer(self, request: ApiRequest) -> AssetLocation:
        peer = _peer_named(request)
        stream = queries.find_stream(self._catalog, request.account, request.names[0])
        consumers = self._catalog.consumers(stream.raft_group)
        asset = next((each for each in consumers if each.name == request.names[1]), None)
        if asset is None:
            raise errors.CONSUMER_NOT_FOUND()
        target = tuple(self._target_without_peer(asset, peer))
        return queries.location_of(self._reconciler.reconcile(replace(asset, target=target)))

    @ApiCall("STREAM.MOVE", Permission.INTERNAL, Retry.NEVER)
    def move(self, request: ApiRequest) -> AssetLocation:
        wanted = decode_request(request.body, MoveRequest)
        asset = queries.find_stream(self._catalog, request.account, request.names[0])
        node = queries.find_node(self._catalog, wanted.server, among=asset.target)
        if node is None:
            known = queries.find_node(self._catalog, wanted.server)
            raise errors.PEER_NOT_MEMBER() if known else errors.SERVER_NOT_MEMBER()
        config = asset.spec.config
        tags = config.placement.tags if config.placement else ()
        placement = Placement(wanted.cluster, (*tags, *wanted.tags))
        need = self._room.need_of(asset)
        spare = self._placer.candidates(placement, asset.target, need)
        if not spare:
            why = self._placer.explain_shortage(placement, asset.target, need)
            raise errors.CLUSTER_NO_PEERS(why)
        return self._change(asset, config, self._swapped(asset.target, node, spare))

    def forget_refused_placement(self) -> None:
        self.refused_placements = {}

    def retarget(self, asset: Asset, nodes: Sequence[str]) -> None:
        self._change(asset, asset.spec.config, nodes)

    def _change(self, asset: Asset, config: StreamConfig, nodes: Sequence[str]) -> AssetLocation:
        spec, origin = asset.spec, asset.moved_from
        if origin is None and set(nodes) != set(asset.target):
            origin = MoveOrigin(asset.target, asset.replicas, spec.config.placement)
        asset = replace(asset, replicas=config.num_replicas, target=tuple(nodes), moved_from=origin)
        return queries.location_of(self.set_spec(asset, replace(spec, config=config)))

    def _reserve(self, stream: Asset) -> None:
        config = stream.spec.config
        self._subject_owners.add(stream.account, config.subjects, stream.raft_group)
        self._reserved[stream.account, config.storage] += _reserved_bytes(config)

    def _release(self, stream: Asset) -> None:
        config = stream.spec.config
        self._subject_owners.remove(stream.account, config.subjects)
        self._reserved[stream.account, config.storage] -= _reserved_bytes(config)

    def _with_origins(self, account: str, config: StreamConfig) -> StreamConfig:
        def find(name: str) -> StreamConfig | None:
            asset = self._catalog.stream(account, name)
            return asset.spec.config if asset else None

        return stream_api.checked_against_origins(config, find)

    def _check_quota(
        self, account: str, config: StreamConfig, quota: Quota, old: StreamConfig | None
    ) -> None:
        """Refuse a config that passes the account's byte limits.

        An account that is over a lowered limit may still make changes that take no more.
        """
        in_memory = config.storage == "memory"
        most_bytes = quota.max_memory if in_memory else quota.max_storage
        each_bytes = quota.memory_max_stream_bytes if in_memory else quota.storage_max_stream_bytes
        if config.max_bytes <= 0 and max(most_bytes, each_bytes) >= 0:
            raise errors.MAX_BYTES_REQUIRED()
        if 0 <= each_bytes < config.max_bytes and not (old and config.max_bytes <= old.max_bytes):
            raise errors.MAX_STREAM_BYTES_EXCEEDED()
        if most_bytes < 0:
            return
        more_bytes = _reserved_bytes(config) - (_reserved_bytes(old) if old else 0)
        if more_bytes > 0 and self._reserved[account, config.storage] + more_bytes > most_bytes:
            raise errors.MEMORY_EXCEEDED() if in_memory else errors.STORAGE_EXCEEDED()

    def _check_keyed_state(self, stream: Asset, config: StreamConfig, quota: Quota) -> None:
        """Refuse to give an account back storage that a stream's groups may have filled."""
        shrinks = config.max_bytes < stream.spec.config.max_bytes
        if shrinks and quota.max_storage >= 0 and self._catalog.groups_with_state(stream):
            raise errors.STREAM_GENERAL(
                "max_bytes can not be lowered while the stream has a group with state, since in an"
                " account with a storage limit it bounds that group's values too"
            )

    def _check_catalog_space(self, config: StreamConfig, old: StreamConfig | None) -> None:
        more_bytes = len(msgpack.encode(config)) - len(msgpack.encode(old))
        if more_bytes > max(0, self._catalog.free_bytes):
            raise errors.CATALOG_FULL()

    def _choose_nodes(
        self, nodes: Sequence[str], count: int, placement: Placement | None, need: Need
    ) -> list[str]:
        """Add nodes until there are `count`, or raise an error that says why there are too few.

        In a cluster of one node, any placement matches. The stream moves once a node that does
        match has joined.
        """
        available = node_count(self._catalog)
        required = None if available == 1 else placement
        chosen = self._placer.grow(nodes, count, self._placer.candidates(required, need=need))
        if len(chosen) >= count:
            return chosen
        if self._room.fits_an_empty_node(need):  # or another node would not help
            tags = placement.tags if placement else ()
            self.refused_placements = {tags: self._context.replica.now.mono_s}
        why = self._placer.explain_shortage(required, chosen, need)
        if count <= available:
            raise errors.CLUSTER_NO_PEERS(why)
        shortage = f"{count} replicas need {count} nodes, and this cluster has {available}"
        if available == 1:
            raise errors.REPLICAS_NEED_CLUSTER(shortage)
        raise errors.CLUSTER_NO_PEERS(f"{why}, {shortage}")

    def _target_without_peer(self, asset: Asset, peer: str) -> list[str]:
        """Return the asset's target, with a spare node in place of the one that `peer` names."""
        node = queries.find_node(self._catalog, peer, among=asset.target)
        if node is None:
            raise errors.PEER_NOT_MEMBER()
        if not (spare := self._placer.spare_nodes(asset)):
            raise errors.PEER_REMAP()
        return self._swapped(asset.target, node, spare)

    def _swapped(self, nodes: Sequence[str], leaving: str, spare: list[str]) -> list[str]:
        return self._placer.grow([node for node in nodes if node != leaving], len(nodes), spare)

    def _check_overlap(self, account: str, config: StreamConfig, group: str) -> None:
        for subject in config.subjects:
            if any(other != group for other in self._subject_owners.overlapping(account, subject)):
                raise errors.STREAM_SUBJECT_OVERLAP()


def _peer_named(request: ApiRequest) -> str:
    wanted = decode_request(request.body, PeerRequest)
    if not (wanted.peer_id or wanted.peer):
        raise errors.BAD_REQUEST()
    return wanted.peer_id or wanted.peer


def _reserved_bytes(config: StreamConfig) -> int:
    return max(config.max_bytes, 0) * config.num_replicas
