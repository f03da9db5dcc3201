"""The node actor.

Start with `node.py`. It joins `actor_pool.py` (the processes), `reconciler.py` (which replica runs
in which process) and `discovery.py` (the other nodes).
"""
