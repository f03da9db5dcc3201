"""Framed connections between actors."""
