"""What a node concludes from its catalog, and what makes two catalogs equal."""

import pytest
from msgspec.structs import replace

from jetray.meta.api.stream_recovery import with_sole_peer
from jetray.meta.catalog.catalog import Asset, Catalog, Tombstone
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


def test_a_copy_stays_equal_though_it_never_had_the_tombstones_that_were_cleared():
    original = Catalog()
    original.set_revision(2)
    original.add_tombstone(Tombstone("b", "S1-0", 2, 1))
    original.clear_tombstones("b", 1)
    copy = Catalog(original.full_update())
    for catalog in original, copy:
        for node in "ab":
            catalog.add_tombstone(Tombstone(node, "S2-0", 1, 2))
    assert copy.full_update() == original.full_update()
