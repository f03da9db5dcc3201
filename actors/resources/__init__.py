"""Keeps a node within its memory and storage.

Each actor's `meter.py` measures its streams, and the node actor's `budget.py` sums the reports.
`system_memory.py` asks the system how much is left, and `garbage.py` frees closed replicas.
`idle_heap.py` gives back what a quiet process no longer needs.
"""
