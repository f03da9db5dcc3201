"""The files that say what a node and its cluster are, apart from the replicas themselves.

Start with `identity.py` for a node and `bootstrap.py` for a cluster. `catalog_store.py` keeps the
catalog, in the files of `journal.py`. `replica_locks.py` locks the replicas' directories.
"""
