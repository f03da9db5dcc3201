"""A consumer leader's side of `wire/consumer_feed.py`: all that it gets from streams.

Start with `session.py`, which reads from the stream replica on the same node and fills in the
`backlog`. `stream_rpc.py` calls the stream's leader, for the `read_barrier` among others.
"""
