"""The live messages: their in-memory tables, and reading their bodies. Start at `live.py`."""
