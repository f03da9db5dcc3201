"""The public NATS protocol: framing, headers, subjects and, in `api/`, the JetStream API.

Start with `framing.py`. What actors send one another is in `jetray.wire`.
"""
