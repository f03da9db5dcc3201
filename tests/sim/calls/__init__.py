"""Counts the Python calls and syncs that each operation costs, in simulated runs with no faults."""
