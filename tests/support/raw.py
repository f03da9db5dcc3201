"""A NATS client that hides nothing: tests see each line, status and header as it was sent."""

import asyncio
import itertools
import json
import uuid
from contextlib import suppress
from dataclasses import dataclass

from tests.support import schemas
from tests.support.waiting import TIMEOUT_S

CONNECT = {"verbose": False, "headers": True, "no_responders": True, "protocol": 1}


@dataclass(frozen=True)
class Message:
    """One MSG or HMSG as received. `head` is its header block."""

    subject: str
    sid: str
    reply: str
    head: bytes
    data: bytes

    @property
    def status(self):
        """What follows the version, such as `404 No Messages`; empty for a plain message."""
        return self.head.partition(b"\r\n")[0].removeprefix(b"NATS/1.0").strip().decode()

    @property
    def headers(self):
        fields = (line.partition(":") for line in self.head.decode().split("\r\n")[1:] if line)
        return {name: value.strip() for name, _, value in fields}

    def json(self):
        return json.loads(self.data)


def encode(body):
    """Bytes as they are, text as UTF-8, None as nothing, and anything else as JSON."""
    if body is None:
        return b""
    if isinstance(body, bytes):
        return body
    return (body if isinstance(body, str) else json.dumps(body)).encode()


class RawClient:
    """One connection, for one task at a time. Every read fails after `timeout_s`."""

    def __init__(self, reader, writer):
        self.info = {}
        self.timeout_s = TIMEOUT_S
        self.checks_schemas = False
        self._reader, self._writer = reader, writer
        self._unread = []
        self._ids = itertools.count(1)
        self._inbox = None

    @classmethod
    async def open(cls, port, *, handshake=True, **options):
        """Connects and reads INFO. With `handshake`, also sends CONNECT with `options`."""
        client = cls(*await asyncio.open_connection("127.0.0.1", port, limit=1 << 24))
        client.info = json.loads((await client.line()).removeprefix(b"INFO "))
        if handshake:
            await client.send(b"CONNECT %b\r\n" % encode(CONNECT | options))
            await client.flush()
        return client

    async def close(self):
        self._writer.close()
        with suppress(ConnectionError):
            await self._writer.wait_closed()

    async def send(self, data):
        self._writer.write(data)
        await self._writer.drain()

    async def line(self):
        """The next line without its CRLF, or None once the server has closed the connection."""
        try:
            async with asyncio.timeout(self.timeout_s):
                return (await self._reader.readuntil(b"\r\n"))[:-2]
        except (asyncio.IncompleteReadError, ConnectionResetError):
            return None

    async def pub(self, subject, body=None, *, reply="", headers=None):
        """Publishes. `headers` is a dict, or a whole header block as bytes."""
        data, target = encode(body), f"{subject} {reply}".strip().encode()
        if not headers:
            await self.send(b"PUB %b %d\r\n%b\r\n" % (target, len(data), data))
            return
        if not isinstance(headers, bytes):
            fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            headers = f"NATS/1.0\r\n{fields}\r\n".encode()
        sizes = len(headers), len(headers) + len(data)
        await self.send(b"HPUB %b %d %d\r\n%b%b\r\n" % (target, *sizes, headers, data))

    async def sub(self, subject, queue=""):
        """Subscribes, waits until the server has seen it, and returns the sid."""
        sid = f"s{next(self._ids)}"
        await self.send(" ".join(filter(None, ["SUB", subject, queue, sid])).encode() + b"\r\n")
        await self.flush()
        return sid

    async def unsub(self, sid):
        await self.send(f"UNSUB {sid}\r\n".encode())

    async def flush(self):
        """Sends PING and waits for PONG. Messages that come first are kept for `next_msg`."""
        await self.send(b"PING\r\n")
        while (message := await self._read()) is not None:
            self._unread.append(message)

    async def next_msg(self, sid=None):
        """The next message of the subscription `sid`, or of any."""
        return await self._first(lambda message: sid in (None, message.sid))

    async def received(self, sid=None):
        """Flushes, and takes all that has come for the subscription `sid`, or for any."""
        await self.flush()
        taken = [message for message in self._unread if sid in (None, message.sid)]
        self._unread = [message for message in self._unread if sid not in (None, message.sid)]
        return taken

    async def request(self, subject, body=None, *, headers=None):
        """Publishes and returns the first answer, which may be a status or a pulled message."""
        if self._inbox is None:
            self._inbox = f"_INBOX.{uuid.uuid4().hex}"
            await self.send(f"SUB {self._inbox}.* replies\r\n".encode())
        reply = f"{self._inbox}.{next(self._ids)}"
        await self.pub(subject, body, reply=reply, headers=headers)
        return await self._first(
            lambda message: (
                message.sid == "replies"
                and (message.subject == reply or not message.subject.startswith(self._inbox))
            )
        )

    async def api(self, subject, body=None, *, headers=None):
        """Sends a request to `$JS.API.<subject>` and returns the decoded reply, error or not."""
        reply = await self.request(f"$JS.API.{subject}", body, headers=headers)
        assert not reply.status, f"$JS.API.{subject} was answered with {reply.status}"
        return schemas.check(reply.json()) if self.checks_schemas else reply.json()

    async def violations(self):
        """Flushes, and returns the permission errors that came first, less their common start."""
        await self.send(b"PING\r\n")
        found = []
        while (line := await self.line()) != b"PONG":
            if line.startswith(b"-ERR"):
                found.append(line.decode().removeprefix("-ERR 'Permissions Violation for ")[:-1])
        return found

    async def violations_of(self, subject, body=None):
        """Sends a request, and returns the permission errors that it causes."""
        await self.pub(subject, body, reply="_INBOX.unused")
        return await self.violations()

    async def _first(self, wanted):
        for position, message in enumerate(self._unread):
            if wanted(message):
                return self._unread.pop(position)
        while True:
            if (message := await self._read()) is None:
                continue
            if wanted(message):
                return message
            self._unread.append(message)

    async def _read(self):
        """The next message, or None for a PONG."""
        while True:
            line = await self.line()
            if line is None or line.startswith(b"-ERR"):
                raise ConnectionError(line.decode() if line else "the server hung up")
            verb, *fields = line.decode().split(" ")
            if verb == "PONG":
                return None
            if verb == "PING":
                await self.send(b"PONG\r\n")
            elif verb in ("MSG", "HMSG"):
                fields = [field for field in fields if field]
                size = int(fields.pop())
                head_size = int(fields.pop()) if verb == "HMSG" else 0
                subject, sid, reply = [*fields, ""][:3]
                async with asyncio.timeout(self.timeout_s):
                    data = await self._reader.readexactly(size + 2)
                return Message(subject, sid, reply, data[:head_size], data[head_size:-2])
