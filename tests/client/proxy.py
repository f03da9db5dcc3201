"""A TCP proxy on loopback that loses, holds up or cuts what a client and its server send."""

import asyncio
from contextlib import suppress


class Link:
    """One client's connection. Each direction can be held, and what was held dropped or sent."""

    def __init__(self, client, server):
        self.writers = {"up": server, "down": client}
        self.held = {"up": None, "down": None}

    def hold(self, direction):
        self.held[direction] = self.held[direction] or bytearray()

    def release(self, direction):
        data, self.held[direction] = self.held[direction], None
        self.writers[direction].write(data)

    def lose(self, direction):
        self.held[direction] = None

    def cut_client(self):
        """Closes the client's side. What is held for the server can still be released."""
        self.writers["down"].transport.abort()


class Proxy:
    """Passes bytes on. `await proxy.at(...)` gives the link once it has begun to hold some."""

    def __init__(self, port):
        self._target = port
        self._rules = []
        self._tasks = set()
        self.links = []
        self.is_down = False
        self.is_reading = asyncio.Event()
        self.is_reading.set()

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"nats://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._listener.close()
        self.is_reading.set()
        for link in self.links:
            for writer in link.writers.values():
                writer.transport.abort()
        await asyncio.gather(*self._tasks)

    def at(self, direction, text):
        """Holds a direction, from the next protocol message that has `text`."""
        found = asyncio.get_running_loop().create_future()
        self._rules.append((direction, text, found))
        return found

    async def _serve(self, client_reader, client_writer):
        if self.is_down:
            client_writer.transport.abort()
            return
        self._tasks.add(asyncio.current_task())
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._target)
        link = Link(client_writer, server_writer)
        self.links.append(link)
        await asyncio.gather(
            self._pump(link, "up", client_reader), self._pump(link, "down", server_reader)
        )

    async def _pump(self, link, direction, reader):
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                frame = await read_frame(reader)
                await self.is_reading.wait()
                for rule in self._rules:
                    if rule[0] == direction and rule[1] in frame:
                        self._rules.remove(rule)
                        link.hold(direction)
                        rule[2].set_result(link)
                        break
                if link.held[direction] is not None:
                    link.held[direction] += frame
                elif not link.writers[direction].is_closing():
                    link.writers[direction].write(frame)


async def read_frame(reader):
    """One protocol line, with its payload if it has one."""
    line = await reader.readuntil(b"\r\n")
    if line.startswith((b"PUB ", b"HPUB ", b"MSG ", b"HMSG ")):
        return line + await reader.readexactly(int(line.split()[-1]) + 2)
    return line
