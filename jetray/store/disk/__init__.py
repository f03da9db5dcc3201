"""The disk interface, and the store's tools over it: file names, two-copy files and tasks.

Start at `interface.py`, which says what is durable when.
"""
