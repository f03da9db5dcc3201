"""The gateway actor: client connections, authentication, routing, the API and monitoring.

Start with `gateway.py`, which wires the parts together. The folders are layers, and each imports
only those below it: `monitor`; `api`; `client` and `remote`; `cluster` and `auth`; `routing`.
"""
