"""The API calls that a consumer's leader answers. Start with `calls.py`, which declares them.

`group_calls.py` declares a message group's own, and `requests.py` decides when each one runs and
when it is answered.
"""
