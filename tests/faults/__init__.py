"""Fault injection on test hosts, with a checker of the guarantees. Start at trial.py."""
