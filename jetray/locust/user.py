"""The Locust user that a locustfile subclasses."""

import gc
import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

from gevent import Greenlet
from gevent.pool import Group
from locust import User, events
from locust.env import Environment

from jetray.locust import event_loop, hosts, last_reports
from jetray.locust.client import NatsClient
from jetray.locust.connection import TIMEOUT_S, Connection
from jetray.locust.measurement import report
from jetray.locust.rows import ROWS
from jetray.login import Login


def _freeze_imports(**_: object) -> None:
    """Keep garbage collection from scanning the imported modules, as `--processes` does.

    Each such scan stops every user for tens of milliseconds, which would be reported as latency.
    """
    gc.collect()
    gc.freeze()


events.init.add_listener(_freeze_imports)
events.init.add_listener(event_loop.send_interrupt_to_locust)
events.init.add_listener(last_reports.install)
events.init.add_listener(hosts.hide_logins)
events.test_start.add_listener(hosts.hide_logins)  # of a host that was typed into the web UI
events.test_stopping.add_listener(hosts.hide_logins)
events.test_start.add_listener(ROWS.clear)

_class_numbers = itertools.count()


class NatsUser(User):
    """A Locust user with a NATS connection of its own, as `self.client`.

    `host` is one or more URLs with commas between, and is by default `NATS_URL`. The users of each
    class take the URLs in turn. A user connects at its first operation, and again after an outage.
    """

    abstract = True

    login: Login | None = None
    """The credentials and TLS settings. By default, those of the `NATS_*` variables."""

    timeout_s: float = TIMEOUT_S
    """How long an operation, or an attempt to connect, may take before it fails."""

    reports_connections: bool = True
    """Whether each attempt to connect is reported, in a `connect` row for its server."""

    _declared_host: ClassVar[str | None] = None
    _user_numbers: ClassVar[Iterator[int]] = itertools.count()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._user_numbers = itertools.count(next(_class_numbers))
        if host := vars(cls).get("host"):
            cls._declared_host, cls.host = host, hosts.without_logins(host)

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        declared = self._declared_host
        connection = Connection(
            declared if declared and hosts.without_logins(declared) == self.host else self.host,
            self.login,
            timeout_s=self.timeout_s,
            first_server=next(self._user_numbers) + getattr(environment.runner, "worker_index", 0),
            on_connect=self._on_connect if self.reports_connections else None,
        )
        self.client = NatsClient(self, connection)

    def start(self, group: Group) -> "Greenlet[..., None]":
        """Start the user. Its connection closes when it ends, whatever its `on_stop` does."""
        greenlet: Greenlet[..., None] = super().start(group)
        greenlet.rawlink(lambda _: self.client.connection.close())
        return greenlet

    def _on_connect(self, server: str, seconds: float, error: Exception | None) -> None:
        report(self, "connect", server, seconds, 0, error)
