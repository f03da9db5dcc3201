"""Real gateways, joined by an in-memory transport. The test plays the replicas.

Clients come through real sockets, or in memory.
"""

import asyncio
import socket
import time
from contextlib import AsyncExitStack
from random import Random

from msgspec import msgpack

from jetray.gateway.auth.config import AuthConfig
from jetray.gateway.gateway import Gateway
from jetray.gateway.limits import Limits
from jetray.gateway.listener import TcpListener
from jetray.gateway.runtime import Runtime
from jetray.gateway.settings import GatewaySettings
from jetray.meta.catalog.catalog import Catalog
from jetray.wire.envelope import Address, Channel, Envelope
from jetray.wire.gateway import LeaderClaim, LeaderClaims, ToReplica
from tests.support.servers import Server
from tests.support.waiting import TIMEOUT_S, eventually

ACCOUNT = "$G"


class RecordingApi:
    """In place of the API's dispatcher. A test sets `handler`."""

    def __init__(self, context):
        self.context = context
        self.calls = []
        self.envelopes = []
        self.handler = lambda call: None

    def handle(self, call):
        self.calls.append(call)
        return self.handler(call)

    def deliver(self, envelope):
        self.envelopes.append(envelope)


class StoppableClock:
    """A `Scheduler` on the running loop. Its time stands at `now_s`, once a test has set that."""

    def __init__(self):
        self.now_s = None
        self._loop = asyncio.get_running_loop()
        self.call_soon, self.call_later = self._loop.call_soon, self._loop.call_later

    def time(self):
        return self._loop.time() if self.now_s is None else self.now_s


class MemoryStream:
    """A client's `ByteStream` with no socket. Making one is all that a listener has to do."""

    ip, port, tls = "memory", 0, None

    def __init__(self, gateway, codec=None):
        self.writes = []
        self.paused = self.ended = False
        self.connection = gateway.accept(self, codec)

    @property
    def written(self):
        return b"".join(self.writes)

    async def send(self, data):
        """Give the gateway one read, and wait until it reads again and has written."""
        self.connection.on_data(data)
        while self.connection.reading.pauses:
            await asyncio.sleep(0)
        await asyncio.sleep(0)

    def write(self, data):
        self.writes.append(bytes(data))
        return 0

    def pending_bytes(self):
        return 0

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def shut_down(self):
        self.ended = True

    def abort(self):
        self.ended = True
        asyncio.get_running_loop().call_soon(self.connection.on_closed)


class FakeReplica:
    """A replica in an actor of its own, played by the test."""

    def __init__(self, rig, node, leader_claim):
        self.leader_claim = leader_claim
        self.address = Address(node, leader_claim.raft_group)
        self.actor = Address(node, f"actor-of-{leader_claim.raft_group}")
        self.inbox = asyncio.Queue()
        self._rig = rig

    def claim(self, nodes=None):
        self._announce(LeaderClaims([self.leader_claim], []), nodes)

    def withdraw(self, nodes=None):
        self._announce(LeaderClaims([], [self.leader_claim.raft_group]), nodes)

    def answer(self, message, node=0):
        envelope = Envelope(
            self._rig.addresses[node], self.address, Channel.CLIENT, msgpack.encode(message)
        )
        self._rig.running[node].deliver(envelope)

    async def next(self):
        async with asyncio.timeout(TIMEOUT_S):
            return await self.inbox.get()

    def drain(self):
        return [self.inbox.get_nowait() for _ in range(self.inbox.qsize())]

    def _announce(self, claims, nodes):
        for node in range(len(self._rig.running)) if nodes is None else nodes:
            to = self._rig.addresses[node]
            self._rig.running[node].deliver(
                Envelope(to, self.actor, Channel.CLIENT, msgpack.encode(claims))
            )


class Rig(Server):
    """It is also the `Transport` of all its gateways."""

    def __init__(self, nodes=1, token="", config=None, listening=True, seams=(), **limits):
        """`seams` are an authenticator and an account resolver, in place of the config's."""
        super().__init__(self, is_jetray=True)
        self.addresses = []
        self.running = []
        self.listeners = []
        self.apis = []
        self.unlisted = set()
        self._nodes, self._listening, self._seams = nodes, listening, seams
        self._admission = AuthConfig(**{"token": token, **(config or {})})
        self._limits = Limits(**limits)
        self._replicas = {}
        self._cut = set()
        self._frozen = {}
        self._stack = AsyncExitStack()

    @property
    def ports(self):
        return [listener.port for listener in self.listeners]

    async def __aenter__(self):
        self.clock = StoppableClock()
        for _ in range(self._nodes):
            await self.add()
        await self.meshed()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()
        await super().__aexit__()

    async def add(self):
        address = Address(f"n{len(self.running)}", "gateway")
        settings = GatewaySettings(name=address.node, auth=self._admission, limits=self._limits)
        runtime = Runtime(self.clock, Random(len(self.running)), time.time_ns)
        gateway = Gateway(address, self, runtime, settings, Catalog(), self._api, *self._seams)
        self._stack.push_async_callback(gateway.close)
        if self._listening:
            sock = socket.create_server(("127.0.0.1", 0))
            self.listeners.append(TcpListener(sock, gateway.auth, gateway.accept))
            self._stack.callback(self.listeners[-1].close)
            await self.listeners[-1].listen()
        gateway.start(self.ports[-1] if self._listening else 4222)
        self.addresses.append(address)
        self.running.append(gateway)
        self.directory_changed()

    async def reload(self, **config):
        for gateway in self.running:
            gateway.auth.configure(AuthConfig(**config))
        for listener in self.listeners:
            await listener.listen()

    async def lame_duck(self, node, grace_s, spread_s):
        self.listeners[node].close()
        await self.running[node].lame_duck(grace_s, spread_s)

    def in_memory(self, node=0, codec=None):
        return MemoryStream(self.running[node], codec)

    async def logged_in(self, node=0, then=b""):
        """A client in memory that has logged in and sent `then`, with nothing written to it yet."""
        client = self.in_memory(node)
        options = b'{"verbose":false,"headers":true,"no_responders":true}'
        await client.send(b"CONNECT %b\r\n%bPING\r\n" % (options, then))
        client.writes.clear()
        return client

    async def meshed(self):
        others = len(self.running) - 1
        await eventually(lambda: all(each.status().peers == others for each in self.running))

    def directory_changed(self):
        for gateway in self.running:
            gateway.on_directory_changed()

    def stream(self, name, *subjects, node="n0", group=None, **fields):
        subjects = tuple(subject.encode() for subject in subjects)
        return self._replica(
            node, LeaderClaim(group or name, "stream", ACCOUNT, name, "", subjects, **fields)
        )

    def consumer(self, stream, name, node="n0"):
        return self._replica(
            node, LeaderClaim(f"{stream}-{name}", "consumer", ACCOUNT, stream, name)
        )

    def break_link(self, one, other):
        self._set_link(one, other, False)

    def restore_link(self, one, other):
        self._set_link(one, other, True)

    def freeze(self, node):
        """Envelopes to the gateway pile up, as if its process had been stopped."""
        self._frozen[self.addresses[node]] = []

    def thaw(self, node):
        for envelope in self._frozen.pop(self.addresses[node]):
            self._arrive(envelope)

    def queued_for(self, node):
        return self._frozen[self.addresses[node]]

    def send(self, envelope, urgent=False):
        if envelope.to in self._replicas:
            message = msgpack.decode(envelope.data, type=ToReplica)
            self._replicas[envelope.to].inbox.put_nowait(message)
        elif envelope.to in self.addresses:
            asyncio.get_running_loop().call_soon(self._arrive, envelope)

    def schedule_flush(self):
        asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self):
        for gateway in self.running:
            gateway.flush()

    def locate(self, address):
        if address in self.unlisted:
            return None
        return self._replicas[address].actor if address in self._replicas else address

    def nodes_of(self, mailbox):
        return [address.node for address in self._replicas if address.mailbox == mailbox]

    def gateways(self):
        return [address for address in self.addresses if address not in self.unlisted]

    def node_name(self, node):
        return node

    def _api(self, context):
        self.apis.append(RecordingApi(context))
        return self.apis[-1]

    def _replica(self, node, leader_claim):
        replica = self._replicas[Address(node, leader_claim.raft_group)] = FakeReplica(
            self, node, leader_claim
        )
        replica.claim()
        return replica

    def _arrive(self, envelope):
        if envelope.to in self._frozen:
            self._frozen[envelope.to].append(envelope)
        elif (envelope.sender, envelope.to) not in self._cut:
            self.running[self.addresses.index(envelope.to)].deliver(envelope)

    def _set_link(self, one, other, up):
        for here, there in ((one, other), (other, one)):
            pair = self.addresses[here], self.addresses[there]
            (self._cut.discard if up else self._cut.add)(pair)
        for here, there in ((one, other), (other, one)):
            self.running[here].on_link_changed(self.addresses[there], up)
