"""Segments, indexes and checkpoints, over a small disk interface."""
