"""Keeps backups in object stores, through obstore. Start at `object_path.py`."""
