"""What runs Raft replicas in an actor: real disks, a real clock and the state machines.

Start with `runner.py`.
"""
