"""Runs workers as Ray actors, as many as the backlog needs. See docs/guides/pools.md.

Start reading at `pool`. Its `supervisor` decides how many workers there are, and has a `handle` on
the `actor` of each. `deployed/` runs the same supervisor in an actor, with no terminal.
"""
