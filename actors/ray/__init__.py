"""What makes the actors Ray actors, and starts a Ray for one machine.

Start with `ray_actors.py`. Every use of a private API of Ray is in `compat.py`.
"""
