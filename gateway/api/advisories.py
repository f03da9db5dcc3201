"""The events that the API itself publishes."""

import time
from collections.abc import Mapping
from random import Random

from jetray.gateway.api.context import ApiContext
from jetray.protocol.api.api_json import encode_event

_random = Random()


def advise(
    context: ApiContext, account: str, event: str, kind: str, fields: Mapping[str, object]
) -> None:
    """`event` is the end of the subject, such as `STREAM.CREATED.ORDERS`."""
    payload = encode_event(f"advisory.v1.{kind}", fields, time.time_ns(), _random)
    context.publish(account, f"$JS.EVENT.ADVISORY.{event}".encode(), payload)
