"""Decides which nodes hold each stream and consumer. Start at `reconciler.py`."""
