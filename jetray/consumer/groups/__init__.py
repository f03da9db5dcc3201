"""Message groups: one key's messages in order, under one lease at a time.

A group is a pull consumer with three parts of its own. Start with `key_queues.py`, its backlog.
`dispatcher.py` grants leases, and `ack_handler.py` ends them. `acks/__init__.py` traces the path of
an ack through these, and `state/group_state.py` holds what a group replicates.
"""
