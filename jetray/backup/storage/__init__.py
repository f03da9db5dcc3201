"""Backups on disk: directories, increments, and sets of them. Start at `directory.py`."""
