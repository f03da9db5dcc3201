"""What makes the actors Ray actors, and starts a Ray for one machine.

Start with `ray_actors.py`. `local_ray.py` starts that Ray, whose workers come from
`fork_server.py`. Every use of a private API of Ray is in `compat.py` or `autoscaler_compat.py`.
"""
