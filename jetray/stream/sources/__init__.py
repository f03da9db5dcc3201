"""Sources and mirrors: copying messages from another stream, which is called the origin.

Start at `jetray/wire/sources.py` for the protocol. `fetcher.py` and `ingest.py` run in the stream
that copies, and `server.py` in the origin.
"""
