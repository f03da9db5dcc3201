"""JetStream's API and jetray's additions to it: request structs, their rules, and errors.

Start with `api_json.py` for the conventions, then `stream_api.py` and `consumer_api.py`.
"""
