"""Getting messages to clients. Start with `dispatcher.py`, which chooses the next messages.

It offers them to a sink: `pull.py` shares them among waiting pulls, and `push.py` sends them to the
deliver subject. A sink only fills the outbox, which is sent once the deliveries have committed.
"""
