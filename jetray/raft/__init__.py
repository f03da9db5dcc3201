"""Consensus, with no disk, socket or clock of its own."""
