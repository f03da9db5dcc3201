"""The Raft log and its segment files. Start at `raft_log.py`."""
