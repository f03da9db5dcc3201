"""The calls for which the gateway does more than forward a request to one leader.

`@ApiCall(...)` declares a call that only the gateway handles. `@Leader.call.with_handler` gives a
call that a leader declares its handler in the gateway. Start with `streams.py`.
"""
