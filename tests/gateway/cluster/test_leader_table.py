"""The leader table against a model, over any order of claims and withdrawals."""

from unittest.mock import Mock

from hypothesis import example, given
from hypothesis import strategies as st

from jetray.gateway.cluster.leader_table import LeaderTable
from jetray.wire.envelope import Address
from jetray.wire.gateway import LeaderClaim, LeaderClaims

GROUPS = ["g1", "g2", "g3"]
ACCOUNTS = ["staging", "A"]  # a restored stream goes from one to the other

leader_claims = st.builds(
    LeaderClaim,
    raft_group=st.sampled_from(GROUPS),
    kind=st.just("stream"),
    account=st.sampled_from(ACCOUNTS),
    stream=st.sampled_from(["S", "T"]),
    revision=st.integers(0, 2),
    term=st.integers(0, 2),
)
announcements = st.builds(
    LeaderClaims,
    st.lists(leader_claims, max_size=3),
    st.lists(st.sampled_from(GROUPS)),
    st.booleans(),
)


def restored_and_deleted(group):
    claims = [
        LeaderClaims([LeaderClaim(group, "stream", account, "S")], []) for account in ACCOUNTS
    ]
    return [("n1", update) for update in [*claims, LeaderClaims([], [group])]]


@given(st.lists(st.tuples(st.sampled_from(["n1", "n2"]), announcements)))
@example(restored_and_deleted("g1") + restored_and_deleted("g2"))
def test_names_follow_the_standing_claims_and_every_change_is_reported(updates):
    reported, claims = {}, {}

    def renamed(old, new):
        if old:
            assert reported.pop(old.raft_group) == old
        if new:
            assert new.raft_group not in reported
            reported[new.raft_group] = new

    table = LeaderTable(Mock(), renamed)
    for node, update in updates:
        table.update(Address(node, "actor"), update)
        for group in GROUPS if update.complete else update.withdrawn:
            claims.pop((node, group), None)
        claims.update({(node, claim.raft_group): claim for claim in update.claimed})

        for group in GROUPS:
            standing = [claim for claim in claims.values() if claim.raft_group == group]
            top = max((claim.term for claim in standing), default=None)
            assert table.get(group) in ([each for each in standing if each.term == top] or [None])
        held = list(filter(None, map(table.get, GROUPS)))
        assert {(r.account, r.stream) for r in table.all()} == {(r.account, r.stream) for r in held}
        for claim in held:
            named = table.stream(claim.account, claim.stream)
            assert named in held
            assert named.revision >= claim.revision
        assert reported == {claim.raft_group: claim for claim in table.all()}
