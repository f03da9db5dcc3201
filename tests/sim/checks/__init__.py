"""What the simulator checks: invariants during a run, and histories and convergence after it."""
