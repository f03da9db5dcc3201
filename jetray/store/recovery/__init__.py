"""Opening a store, and dealing with damage: scrubbing, repair from a peer, and salvage.

Start at `loader.py`.
"""
