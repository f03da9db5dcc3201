"""The gateway's side of snapshots and restores. Start with `handler.py`."""
