"""End-to-end tests of consumers, message groups and dead letters."""
