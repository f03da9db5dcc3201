"""Backups in the format of NATS 2.15: the format, a client, and tools that need no server.

Start at `format/archive.py`. Each folder imports only those after it: `client` and `edit`,
`restore`, `storage`, `format`. Of these, the state machines use only `format`.
"""
