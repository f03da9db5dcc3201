"""Client connections, from the socket to the subscriptions.

Start with `connection.py`, which reads a socket, and then `session.py`, which is a logged-in
client.
"""
