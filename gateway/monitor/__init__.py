"""Monitoring: `$SYS` requests, HTTP endpoints, Prometheus metrics and a read-only page.

Start with `server_stats.py`, which both `system.py` and `http.py` serve.
"""
