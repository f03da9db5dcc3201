"""Watching a cluster: `$SYS` requests, HTTP endpoints, metrics and a read-only page."""
