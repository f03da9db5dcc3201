"""Reads streams on other NATS servers, for this cluster's sources and mirrors.

Start with `sources.py`. The other modules load nats-py, so they are imported only when first
needed.
"""
