"""Checkpoints, and the work that rests on them: compaction, erasure and snapshots.

Start at `manifest.py` for what a checkpoint is, then read `checkpointer.py`.
"""
