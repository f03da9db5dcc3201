"""Fuzzing of all that reads bytes from the network."""
