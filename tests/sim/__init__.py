"""The real cores over a fake disk, network and clock. `docs/internals/testing.md` explains it.

Start with `scenarios/replication.py`. A scenario builds a cluster from `fakes/`, runs clients from
`workload/` under the faults of `nemesis.py`, and then applies `checks/`. `planted.py` holds bugs
that the simulator must find.
"""
