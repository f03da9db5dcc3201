"""Runs jetray on a Ray cluster that someone else has started, for `jetray deploy`.

Start with `deployment.py`, which the commands use. It starts `supervisor.py` as an actor on one of
the labelled hosts. All state is on those hosts' disks, and none is in Ray or on its head.
"""
