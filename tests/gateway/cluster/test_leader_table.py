"""The route table against a model, over any order of claims and withdrawals."""

from hypothesis import example, given
from hypothesis import strategies as st

from jetray.gateway.cluster.leader_table import LeaderTable
from jetray.wire.envelope import Address
from jetray.wire.gateway import LeaderClaim, LeaderClaims

GROUPS = ["g1", "g2", "g3"]
ACCOUNTS = ["staging", "A"]  # a restored stream goes from one to the other

routes = st.builds(
    LeaderClaim,
    raft_group=st.sampled_from(GROUPS),
    kind=st.just("stream"),
    account=st.sampled_from(ACCOUNTS),
    stream=st.sampled_from(["S", "T"]),
    revision=st.integers(0, 2),
    term=st.integers(0, 2),
)
letters = st.builds(
    LeaderClaims, st.lists(routes, max_size=3), st.lists(st.sampled_from(GROUPS)), st.booleans()
)


def restored_and_deleted(group):
    claims = [
        LeaderClaims([LeaderClaim(group, "stream", account, "S")], []) for account in ACCOUNTS
    ]
    return [("n1", envelope) for envelope in [*claims, LeaderClaims([], [group])]]


@given(st.lists(st.tuples(st.sampled_from(["n1", "n2"]), letters)))
@example(restored_and_deleted("g1") + restored_and_deleted("g2"))
def test_names_follow_the_standing_claims_and_every_change_is_told(updates):
    told, claims = {}, {}

    def renamed(old, new):
        if old:
            assert told.pop(old.raft_group) == old
        if new:
            assert new.raft_group not in told
            told[new.raft_group] = new

    table = LeaderTable(renamed)
    for node, envelope in updates:
        table.update(Address(node, "actor"), envelope)
        for group in GROUPS if envelope.complete else envelope.withdrawn:
            claims.pop((node, group), None)
        claims.update({(node, route.raft_group): route for route in envelope.claimed})

        for group in GROUPS:
            standing = [route for route in claims.values() if route.raft_group == group]
            top = max((route.term for route in standing), default=None)
            assert table.get(group) in ([each for each in standing if each.term == top] or [None])
        held = list(filter(None, map(table.get, GROUPS)))
        assert {(r.account, r.stream) for r in table.all()} == {(r.account, r.stream) for r in held}
        for route in held:
            named = table.stream(route.account, route.stream)
            assert named in held
            assert named.revision >= route.revision
        assert told == {route.raft_group: route for route in table.all()}
