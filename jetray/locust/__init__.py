"""Locust users for jetray, or any other NATS server. `docs/guides/locust.md` is the guide.

Importing this package imports Locust, which has gevent patch the standard library.
"""

from jetray import extras

extras.require("locust", "jetray.locust", "locust")

# gevent must patch `ssl` before nats-py imports it.
import locust  # noqa: E402, F401

from jetray.locust.client import NatsClient  # noqa: E402
from jetray.locust.connection import Connection  # noqa: E402
from jetray.locust.user import NatsUser  # noqa: E402

__all__ = ["Connection", "NatsClient", "NatsUser"]
