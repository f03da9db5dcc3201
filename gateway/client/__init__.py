"""Client connections, from a stream of bytes to the subscriptions.

Start with `connection.py`, which reads a `ByteStream`, and then `session.py`, which is a logged-in
client.
"""
