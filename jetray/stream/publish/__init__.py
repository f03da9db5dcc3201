"""Publishes from clients: single messages, atomic batches and fast-ingest batches.

Start at `handler.py`, which picks the path for each frame.
"""
