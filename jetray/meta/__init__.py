"""The meta state machine, which decides what streams and consumers exist, and on which nodes.

Start at `catalog/catalog.py` for the state, then read `machine.py` and `leader.py`. Each folder
imports only those after it: `api`, `placement`, `catalog`. Meta records only what is wanted; each
Raft group's own leader gets there, and reports back.
"""
