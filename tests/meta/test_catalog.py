"""What a node concludes from its catalog."""

import pytest
from msgspec.structs import replace

from jetray.meta.api.stream_recovery import with_sole_peer
from jetray.meta.catalog.catalog import Asset, Catalog
from jetray.replica.assignment import Assignment

PEERS = {"a": 1, "b": 2}
KNOWN = Assignment("S1-0", "stream", 5, PEERS | {"c": 3}, PEERS, b"")
MOVING = replace(Asset.new(replace(KNOWN, revision=9, peers=PEERS)), next_peer=100)
SETTLED = MOVING.with_assignment(converged=True)


@pytest.mark.parametrize(
    ("asset", "is_stray"),
    [
        pytest.param(SETTLED, True, id="converged without it"),
        pytest.param(with_sole_peer(MOVING, "a", 9), True, id="recovered without it"),
        pytest.param(MOVING, False, id="may still need its vote"),
        pytest.param(with_sole_peer(MOVING, "a", 4), False, id="recovered before it joined"),
        pytest.param(replace(SETTLED, next_peer=3), False, id="the catalog is behind"),
        pytest.param(replace(SETTLED, leaving={"c": 3}), False, id="leaving"),
    ],
)
def test_a_replica_is_a_stray_only_once_its_group_cannot_need_it(asset, is_stray):
    catalog = Catalog()
    catalog.put(asset)
    assert catalog.is_stray("c", 3, KNOWN) is is_stray
    assert not catalog.is_stray("a", 1, KNOWN)
