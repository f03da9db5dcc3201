"""Filters and obfuscates a backup, with no server. Start at `editing.py`."""
