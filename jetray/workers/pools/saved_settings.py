"""A pool's `Settings` as they are stored, and sent to its workers.

The names in the format are written out, so renaming a setting does not break a deployed pool.
"""

import os
from dataclasses import fields
from typing import Self

from msgspec import Struct, convert, field, structs, to_builtins

from jetray.login import Login
from jetray.workers.settings import Settings


class _SavedLogin(Struct, frozen=True):
    token: str | None = field(name="token")
    user: str | None = field(name="user")
    password: str | None = field(name="password")
    nkey: str | None = field(name="nkey")
    tlsca: str | None = field(name="tlsca")
    tlscert: str | None = field(name="tlscert")
    tlskey: str | None = field(name="tlskey")
    tlsfirst: bool = field(name="tlsfirst")


class SavedSettings(Struct, frozen=True):
    """Has each field of `Settings`. One that is added needs a default."""

    stream: str = field(name="stream")
    group: str = field(name="group")
    servers: list[str] = field(name="servers")
    login: _SavedLogin = field(name="login")
    min_workers: int = field(name="min_workers")
    max_workers: int = field(name="max_workers")
    concurrency: int | None = field(name="concurrency")
    run: int | None = field(name="run")
    batch: int = field(name="batch")
    batch_wait_s: float = field(name="batch_wait_s")
    handler_timeout_s: float = field(name="handler_timeout_s")
    retry_s: float = field(name="retry_s")
    max_retry_s: float = field(name="max_retry_s")
    idle_s: float = field(name="idle_s")
    resources: dict[str, float] = field(name="resources")

    def __repr__(self) -> str:
        return "SavedSettings(...)"  # it holds secrets

    @classmethod
    def of(cls, settings: Settings) -> Self:
        values = {each.name: getattr(settings, each.name) for each in fields(Settings)}
        values["resources"] = dict(settings.resources)
        return convert(to_builtins(values, enc_hook=os.fspath), cls, strict=False)

    def load(self) -> Settings:
        values = structs.asdict(self)
        values["login"] = Login(**structs.asdict(self.login))
        return Settings(**values)
