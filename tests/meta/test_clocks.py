"""Meta's decisions and times do not follow a wrong clock."""

from jetray.wire.envelope import META_GROUP
from jetray.wire.stream_spec import decode_spec
from tests.meta.rig import GRACE_S, Rig


def test_a_wrong_clock_on_the_leader_shortens_no_grace_and_dates_no_stream():
    rig = Rig(others="d")
    stream, leader = rig.create(), rig.leader(META_GROUP)
    placed = rig.target(stream)
    rig.crash(next(node for node in placed if node != leader))
    rig.set_clock(48 * 3600, leader)
    rig.advance(GRACE_S - 3)
    assert rig.target(stream) == placed
    later = rig.create("LATER", replicas=1)
    created_ns = decode_spec(rig.catalog.assets[later].assignment.spec).created_ns
    assert abs(created_ns - rig.now.wall_ns) < 10**9
