"""Measurements at size, one to a module. `client` and `processes` hold what they share."""
