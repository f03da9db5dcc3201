"""Reads Locust's host, which is one or more NATS URLs, and keeps logins out of its reports."""

import os
from typing import Any

from locust.env import Environment

from jetray.login import DEFAULT_URL, is_well_formed

MALFORMED = "(a malformed URL)"
# An option that the master sends to its workers, and that no report or page shows.
_OPTION = "jetray_host_with_logins"
_with_logins: dict[str | None, str] = {}  # by the host that Locust shows


def split(host: str | None) -> list[str]:
    """Return the URLs of a host, or else those of `NATS_URL`, or else the default one.

    They have the logins that `hide_logins` took from that host.
    """
    return _split(_with_logins.get(host, host) or os.environ.get("NATS_URL") or DEFAULT_URL)


def _split(host: str) -> list[str]:
    urls = [url.strip() for url in host.split(",")]
    return [url if "://" in url else f"nats://{url}" for url in urls]


def without_logins(host: str) -> str:
    if "@" not in host:
        return host
    urls = _split(host)
    if not all(map(is_well_formed, urls)):
        return MALFORMED
    parts = (url.partition("://") for url in urls)
    return ",".join(f"{scheme}://{rest.rpartition('@')[2]}" for scheme, _, rest in parts)


def hide_logins(environment: Environment, **_: object) -> None:
    """Take the logins out of the run's host, which Locust shows in its web UI and its reports."""
    options: Any = environment.parsed_options
    if options and environment.host and "@" in environment.host:
        setattr(options, _OPTION, host := environment.host)
        options.host = environment.host = without_logins(host)
        for user_class in environment.user_classes:
            if user_class.host == host:
                user_class.host = environment.host
    if hidden := getattr(options, _OPTION, None):
        _with_logins[without_logins(hidden)] = hidden
