"""A search that takes several loop turns never returns a message that has gone meanwhile."""

import pytest

from jetray.stream.limits import Limits
from jetray.stream.state import search
from jetray.stream.state.subjects.filters import SubjectFilter
from tests.stream.rig import StreamRig, message

SEARCHES = {
    "first": (lambda contents: search.first_match(contents, b"s.*.x"), 201, 202),
    "last": (lambda contents: search.last_match(contents, SubjectFilter(b"s.*.x")), 202, 201),
}


@pytest.mark.parametrize("how", ["deleted", "expired"])
@pytest.mark.parametrize(("start", "gone", "remaining"), SEARCHES.values(), ids=SEARCHES)
def test_a_match_that_goes_during_the_search_is_not_returned(start, gone, remaining, how):
    rig = StreamRig(replicas=1, limits=Limits(slice_size=8), allow_msg_ttl=True)
    ttl = {gone: {"Nats-TTL": "60s"}}
    rig.publish_all(*[message("s.before.y")] * 200)
    rig.publish_all(*[message(f"s.{seq}.x", headers=ttl.get(seq)) for seq in (201, 202)])
    rig.publish_all(*[message(f"s.after{number}.y") for number in range(20_000)])
    searching = start(rig.machine.contents)
    next(searching)
    if how == "deleted":
        assert rig.api("MSG.DELETE", seq=gone, no_erase=True)["success"]
    else:
        rig.world.advance(61)
    with pytest.raises(StopIteration) as done:
        while True:
            next(searching)
    assert done.value.value == remaining
