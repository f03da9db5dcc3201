"""The API calls that a stream's leader answers. Start with `calls.py`, which declares them.

`requests.py` decides when each one runs, and `backup.py` declares those of snapshots and restores.
The calls that list or change consumers are in `stream/consumers/requests.py`.
"""
