"""What replicas do outside the Raft log: snapshots, repair of damage, and erasure.

Start with `wire`, which lists what they send one another.
"""
