"""Meta's handlers for requests about streams, restores, nodes and forced recovery.

Start at `streams.py`.
"""
