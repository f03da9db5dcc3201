"""Simulated clients, which record what they sent and what they were told."""
