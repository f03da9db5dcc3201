"""The commands that start and stop a cluster.

Start with `up.py` for one machine, and `host.py` for the machines of `ray up`.
"""
