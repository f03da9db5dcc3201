"""The catalog, which is meta's replicated state: its structs, queries, proposals and copies.

Start at `catalog.py`.
"""
