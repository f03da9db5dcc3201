"""Which streams and consumers a host keeps in memory, and so forgets when it is stopped."""

from jetray.actors import identity, layout
from jetray.actors.console import Console
from jetray.actors.hosts.site import Site, run_root
from jetray.actors.records import Records
from jetray.actors.spec import load_spec
from jetray.link.directory import Endpoint

FORCE_VARIABLE = "JETRAY_FORCE_STOP"  # for `jetray down`, whose hosts may not know `--force`


def kept_in_memory(site: Site) -> dict[str, str]:
    """The name of each, by group id. It reads the node's files, so works with any link version."""
    own = identity.read(site.node)
    if own is None or not any(map(layout.answers, (run_root() / own.id).glob("*.sock"))):
        return {}
    catalog = Records(own.id, site.node, own.joined).catalog
    held = (catalog.assets[group] for group in catalog.held_by(own.id))
    return {asset.group: catalog.title(asset) for asset in held if asset.assignment.volatile}


async def last_copies(site: Site) -> list[str]:
    """The names of those for which no other node is known to have a good copy."""
    names = kept_in_memory(site)
    if not names:
        return []
    spec = load_spec(site.spec)
    with Console(spec.credentials) as console:
        cluster = await console.cluster_status([Endpoint(path=str(spec.node_socket))])
    safe = (
        {each.id for each in cluster.groups if each.has_copy_beside(spec.name)} if cluster else ()
    )
    return sorted(name for group, name in names.items() if group not in safe)
