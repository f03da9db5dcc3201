"""Runs workers as Ray actors, as many as the backlog needs. See docs/guides/pools.md."""
