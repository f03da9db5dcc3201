"""Backups in directories and buckets, increments, and sets of them. Start at `directory.py`."""
