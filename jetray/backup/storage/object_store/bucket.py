"""Makes the requests to one bucket, with their timeouts and retries.

obstore reads the credentials and the endpoint from the environment.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol

from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, S3Store

from jetray.backup.storage.location import Entry, StoreDenied, StoreFailed
from jetray.backup.storage.object_store import limits
from jetray.backup.storage.object_store.errors import VARIABLE_PREFIXES, Conflict, translated

if TYPE_CHECKING:
    from obstore import PutMode, UpdateVersion
    from obstore.store import ClientConfig, RetryConfig

_Store = S3Store | GCSStore | AzureStore

_STORES: dict[str, type[_Store]] = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}
_ENDPOINT = (
    re.compile(r"https?://([\w.~%:-]+@)?([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(/[!-~]*)?", re.ASCII),
    "is not a URL of the form https://HOST[:PORT]",
)
_WORD = (
    re.compile(r"[!-~]+"),
    "is empty, or has a space, a line break or a character beyond ASCII",
)
# obstore panics on a value that it cannot put into a request.
_S3_VARIABLES = {
    "AWS_ENDPOINT": _ENDPOINT,
    "AWS_ENDPOINT_URL": _ENDPOINT,
    "AWS_ENDPOINT_URL_S3": _ENDPOINT,
    "AWS_ACCESS_KEY_ID": _WORD,
    "AWS_REGION": _WORD,
    "AWS_DEFAULT_REGION": _WORD,
    "AWS_SESSION_TOKEN": (re.compile(r"[!-~]*"), _WORD[1]),
}


class _Timeouts(Enum):
    FIRST = auto()  # until the store has answered
    PROMPT = auto()  # for a request whose answer begins at once
    LONG = auto()  # for an upload or a copy, which is answered only at its end


class HeldLock(Protocol):
    """A lock that this command has taken in the bucket."""

    async def refresh(self) -> None:
        """Renew the lock, unless that was done just now."""

    def check(self) -> None:
        """Raise `StoreFailed` if another command has the lock, or could soon take it."""


class Bucket:
    """One command's connection to a bucket. Requests raise `StoreFailed` or `FileNotFoundError`."""

    def __init__(self, scheme: str, name: str, warn: Callable[[str], None]) -> None:
        self.warn = warn
        self.locks: list[HeldLock] = []
        self._scheme, self._name = scheme, name
        self._stores: dict[_Timeouts, _Store] = {}
        self._answers = False

    def url(self, key: str) -> str:
        return f"{self._scheme}://{self._name}/{key}".removesuffix("/")

    async def list(self, key: str) -> dict[str, Entry]:
        """The objects directly below a key, and the prefixes of deeper ones, by name."""
        with self._request(key) as store:
            listing = await store.list_with_delimiter_async(key or None)
        prefix = f"{key}/" if key else ""
        found = dict.fromkeys(listing["common_prefixes"], Entry(is_file=False))
        for each in listing["objects"]:
            found[each["path"]] = Entry(True, each["size"], each["e_tag"])
        # The empty object `a/`, with which consoles mark a folder, is listed as `a`.
        return {path[len(prefix) :]: found[path] for path in found if path.startswith(prefix)}

    async def head(self, key: str) -> Entry:
        with self._request(key) as store:
            found = await store.head_async(key)
        return Entry(True, found["size"], found["e_tag"])

    async def get(self, key: str) -> tuple[bytes, "UpdateVersion"]:
        """A small object's content, and what `put` needs to replace that very version."""
        with self._request(key) as store:
            result = await store.get_async(key)
            version: UpdateVersion = {"e_tag": result.meta["e_tag"]}
            if result.meta["version"]:
                version["version"] = result.meta["version"]
            return bytes(await result.bytes_async()), version

    async def get_range(self, key: str, e_tag: str | None, start: int, end: int) -> bytes:
        try:
            with self._request(key) as store:
                result = await store.get_async(
                    key, options={"if_match": e_tag, "range": (start, end)}
                )
                return bytes(await result.bytes_async())
        except (Conflict, FileNotFoundError):
            raise StoreFailed(
                f"{self.url(key)} was replaced or deleted while it was being read"
            ) from None

    async def put(self, key: str, data: bytes, mode: "PutMode" = "overwrite") -> None:
        """Write an object in one request. Raises `Conflict` if the condition in `mode` fails."""
        is_small = len(data) < limits.BATCH_BYTES // 64
        with self._request(key, _Timeouts.PROMPT if is_small else _Timeouts.LONG) as store:
            await store.put_async(key, data, mode=mode, use_multipart=False)

    async def upload(self, key: str, batches: AsyncIterator[bytes], part_bytes: int) -> None:
        """Write an object in parts. If `batches` raises an error, the upload is aborted."""
        with self._request(key, _Timeouts.LONG) as store:
            await store.put_async(
                key, batches, chunk_size=part_bytes, max_concurrency=limits.PARTS_IN_FLIGHT
            )

    async def copy(self, key: str, to: str) -> None:
        with self._request(to, _Timeouts.LONG) as store:
            await store.copy_async(key, to)

    async def delete(self, key: str) -> None:
        with self._request(key) as store:
            await store.delete_async(key)

    def can_copy(self, size_bytes: int) -> bool:
        """Whether `copy` works, and is complete when it returns. Azure's may go on after that."""
        return self._scheme != "az" and size_bytes <= limits.COPY_BYTES

    async def while_locked(self, write: Callable[[], Awaitable[None]]) -> None:
        """Make a write, but give it up before its retries could reach another command's files."""
        for lock in self.locks:
            await lock.refresh()
            lock.check()
        task = asyncio.ensure_future(write())
        try:
            while not (await asyncio.wait([task], timeout=limits.LOCK_RENEW_S / 3))[0]:
                for lock in self.locks:
                    lock.check()
        finally:
            task.cancel()
        task.result()

    @contextmanager
    def _request(self, key: str, timeouts: _Timeouts = _Timeouts.PROMPT) -> Iterator[_Store]:
        if timeouts is _Timeouts.PROMPT and not self._answers:
            timeouts = _Timeouts.FIRST
        try:
            if timeouts not in self._stores:
                self._stores[timeouts] = self._connect(key, timeouts)
            yield self._stores[timeouts]
        except (BaseError, FileNotFoundError, NotImplementedError, ValueError) as error:
            failure = translated(error, self.url(key))
            # Once a request has run out of retries, each later one would only wait as long again.
            self._answers = isinstance(failure, Conflict | FileNotFoundError | StoreDenied)
            raise failure from None
        self._answers = True

    def _connect(self, key: str, timeouts: _Timeouts) -> _Store:
        for name, (pattern, fault) in _S3_VARIABLES.items() if self._scheme == "s3" else ():
            if name in os.environ and not pattern.fullmatch(os.environ[name]):
                raise StoreFailed(f"{self.url(key)}: {name} {fault}")
        # These options replace all of obstore's HTTP options from the environment.
        allow_http = os.environ.get(f"{VARIABLE_PREFIXES[self._scheme]}_ALLOW_HTTP", "")
        options: ClientConfig = {
            "allow_http": allow_http.lower() in ("true", "1"),
            "timeout": timedelta(seconds=limits.REQUEST_TIMEOUT_S),
        }
        retries: RetryConfig = {
            "max_retries": 1000,  # the time ends them first
            "retry_timeout": timedelta(seconds=limits.RETRY_S),
            "backoff": {"max_backoff": timedelta(seconds=limits.LONGEST_BACKOFF_S)},
        }
        if timeouts is _Timeouts.FIRST:
            retries["max_retries"] = limits.FIRST_RETRIES
            retries["retry_timeout"] = timedelta(seconds=limits.FIRST_TIMEOUT_S)
            options["read_timeout"] = timedelta(seconds=limits.FIRST_TIMEOUT_S)
        elif timeouts is _Timeouts.PROMPT:
            options["read_timeout"] = timedelta(seconds=limits.SILENCE_TIMEOUT_S)
        return _STORES[self._scheme](self._name, client_options=options, retry_config=retries)
