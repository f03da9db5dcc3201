"""The gateway's side of the API: it finds who can answer each call, and waits for the effect.

A call passes through `ingress`, `dispatch`, its handler, `leader_client` and `replica_client`.
Start with `call_table.py`. `jetray/wire/api_call.py` says how to add a call.
"""
