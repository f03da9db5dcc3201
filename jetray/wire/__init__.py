"""The internal protocol: the structs that jetray's actors send one another.

Clients never see these; the public NATS protocol is in `jetray.protocol`. Start with `envelope`,
which defines addresses and the transport, and then read `gateway`.
"""
