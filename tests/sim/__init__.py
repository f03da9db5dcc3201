"""The real cores and gateway over a fake disk, network and clock: see `docs/internals/testing.md`.

Start with `scenarios/replication.py`. A scenario builds a cluster from `fakes/`, runs clients from
`workload/` under the faults of `nemesis.py`, and then applies `checks/`. `planted.py` holds bugs
that the simulator must find, and `calls/` counts what each operation costs.
"""
