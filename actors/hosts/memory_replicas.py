"""Lists the streams and consumers that a host keeps in memory, and would lose if stopped.

A replica counts as the last copy unless another node is known to have a current one.
"""

from jetray.actors.admin_client import AdminClient
from jetray.actors.data_dir import identity
from jetray.actors.data_dir.catalog_store import CatalogStore
from jetray.actors.hosts.host_dir import HostDir, has_running_actors
from jetray.actors.spec import load_spec
from jetray.link.directory import Endpoint

FORCE_VARIABLE = "JETRAY_FORCE_STOP"  # for `jetray down`, whose hosts may not know `--force`


def kept_in_memory(host: HostDir) -> dict[str, str]:
    """Return the name of each memory stream and consumer on a running host, by Raft group.

    It reads the node's files, so it works whatever link version the node speaks.
    """
    own = identity.read(host.node)
    if own is None or not has_running_actors(own.id):
        return {}
    catalog = CatalogStore(own.id, host.node, own.joined).catalog
    held = catalog.assets_on(own.id)
    return {asset.raft_group: catalog.title(asset) for asset in held if asset.assignment.in_memory}


async def last_copies(host: HostDir) -> list[str]:
    """Name the memory streams and consumers that no other node has a current copy of."""
    names = kept_in_memory(host)
    if not names:
        return []
    spec = load_spec(host.spec)
    with AdminClient(spec.credentials) as admin:
        cluster = await admin.cluster_status([Endpoint(path=str(spec.node_socket))])
    groups = cluster.raft_groups if cluster else []
    safe = {group.id for group in groups if group.has_copy_outside(spec.name)}
    return sorted(name for group, name in names.items() if group not in safe)
