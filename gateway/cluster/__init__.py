"""A gateway's traffic with the rest of the cluster: Raft leaders, and the other gateways.

Start with `leader_table.py` and `leader_sinks.py` for the way to a stream, and `inbound.py` for the
way back. `peers.py` carries core NATS messages between gateways.
"""
