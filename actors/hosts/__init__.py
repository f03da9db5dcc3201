"""Runs jetray on the hosts of `ray up`.

Start with `host_agent.py`, which owns Ray on each host. On the head it runs `supervisor.py`, which
keeps node actors on the other hosts as `plan.py` decides, and `autoscaler/`, which starts those
hosts. `install.py` and `releases.py` install versions of jetray, and switch between them.
"""
