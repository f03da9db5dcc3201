"""Raft consensus, with no disk, socket or clock of its own.

It has pre-vote, learners, single-server membership changes, leadership transfer and ReadIndex, much
as etcd has. Two things are unusual: an idle group sends no heartbeats (`leader`), and a peer that
has lost its log may still vote (`votes`). Read `messages`, `peer`, `leader` and `progress`, in that
order.
"""
