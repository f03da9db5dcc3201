"""Tests with the `nats` CLI and with NATS's Go and JavaScript clients."""
