"""What the replicas in one actor share: merged heartbeats, clocks and leader claims.

Start with `context`, which gathers the rest.
"""
