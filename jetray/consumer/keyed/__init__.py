"""The parts that the leader of a group with state has, beside those of any group.

Start with `groups/commit_handler.py`, which takes commits. `values.py` gives each lease its key's
value, and `output_sender.py` takes committed outputs to their streams. `state/records.py` says how
both are stored.

To users, the committed outputs that wait are the group's *outbox*. Here they are the queues of its
targets, since `Outbox` is what any consumer's leader holds back until an entry has committed.
"""
