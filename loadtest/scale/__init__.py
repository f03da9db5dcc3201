"""Measures what large sizes, small budgets and a busy machine cost, beside nats-server.

Each module has a few *cases*: coroutines marked with `harness.case`, which send both brokers the
same requests. `python -m loadtest.scale` runs each on a new broker of each kind.
"""
