"""A replica's dealings with its peers: their liveness, their clocks and membership changes.

Start with `failure_detector`, and then `reconfiguration`.
"""
