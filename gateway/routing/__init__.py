"""Subject routing within one gateway. Nothing here knows of sockets, users or other actors.

Start with `sinks.py` for the vocabulary, and then read `sublist.py` and `router.py`.
"""
