"""The API's limits and timeouts."""

LEADER_WAIT_S = 4.0  # for a Raft group to have a leader; stock clients give up after 5 s
SLOW_CALL_S = 600.0  # for the outcome of a request that a leader has taken
RESENDS = 5  # of a change whose leader was lost before it answered
RETRY_S = 0.05  # before a request goes again to a replica that said it does not lead
QUERY_S = 1.0  # for an answer that could be had elsewhere: from the catalog, or from a leader
DRAIN_S = 3.5  # for outboxes to empty before a deletion, which must still answer within 5 s
SHORTEST_DRAIN_S = 0.5  # even if finding the leader that decides it has used up that time
WITHDRAW_S = 2.0  # for a deleted Raft group's leader to withdraw its claim
LEADER_TRANSFER_S = 1.0  # for a new leader to be known after a step-down
GATHER_S = 3.0  # for all the infos of one list; the rest are reported as missing
GATHER_WIDTH = 64  # requests under way for one list
CALLS_IN_FLIGHT = 10_000  # in one gateway; past it, a call is refused
AUDITED_BYTES = 64 << 10  # of a request or a response; an audit advisory leaves longer ones out
GETS_PER_REQUEST = 256  # direct gets that are batched into one `Gets`
