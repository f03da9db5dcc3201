"""The transport between actors: framed, authenticated connections over TCP and Unix sockets.

Start with `transport`. It looks an address up in the `directory`, and writes to that actor's
`peer_link`, whose lanes each use a `connection`.
"""
