"""The autoscaler that the head runs in place of Ray's own process, anew after each `ray up`.

Ray's code still decides how many hosts the cluster needs. But it takes every host to be disposable:
it ends one whose setup fails, and never tries that address again. So `hosts.py` sets the hosts up
and starts them, and has the last word on which are let go. Start with `__main__.py`.
"""
