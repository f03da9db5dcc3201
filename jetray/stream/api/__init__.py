"""A stream leader's answers to the JetStream API: info, gets, purge, delete and backups.

Start at `requests.py`. The calls that list or change consumers are in `stream/consumers`.
"""
