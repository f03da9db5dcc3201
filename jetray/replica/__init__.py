"""Runs Raft groups: joins Raft, the store and a state machine into a replica.

Start with `machine`, the contract that streams, consumers and meta implement. An actor has one
`ReplicaHost`, which has a `Replica` for each Raft group, which has a `Driver` while its files are
open. `hosting/` is what the replicas of one actor share, `peers/` watches and changes a group's
members, and `transfer/` moves data outside the log.
"""
