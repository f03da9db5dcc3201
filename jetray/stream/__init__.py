"""The stream state machine: messages, their admission, retention, sources and consumers.

Start at `machine.py`, which the replica driver calls, and `leader.py`, which wires together what
only a leader runs. Every part is given one `StreamContext`. A folder imports only those after it:
`api`, `sources`, `timed`, `publish`, `write`, `consumers`, `state`.
"""
