"""A stream's side of its consumers: which exist, what they read, and what their acks remove.

Start at `jetray/wire/consumer_feed.py` for the protocol, then `stream_consumers.py`. The consumer's
own state machine is `jetray.consumer`.
"""
