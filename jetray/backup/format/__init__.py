"""Encodes and decodes a backup's archive. Start at `archive.py`.

This is a core: it does no I/O, and imports no state machine.
"""
