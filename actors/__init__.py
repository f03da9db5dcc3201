"""The Ray actors: thin shells that own sockets, files and clocks, and drive the cores.

Start with `node/node.py`, the node actor, and `actor.py`, which is every other actor. `control.py`
has what the two send each other. `replica/` runs Raft replicas in an actor, `data_dir/` reads and
writes a node's own files, `resources/` keeps a node within its memory and storage, `ray/` makes all
of these Ray actors, and `hosts/` runs them on the machines of `ray up`.
"""
