"""Real gateways on real sockets, joined by a post in memory, with the test as every replica."""

import asyncio
from contextlib import AsyncExitStack

from msgspec import msgpack

from jetray.gateway.access import Admission
from jetray.gateway.gateway import Gateway
from jetray.gateway.limits import Limits
from jetray.gateway.settings import Settings
from jetray.protocol.letters import Address, Channel, Letter
from jetray.protocol.traffic import Route, Routes, ToReplica
from tests.support.servers import Server
from tests.support.waiting import TIMEOUT_S, eventually

ACCOUNT = "$G"


class Recorder:
    """In place of the API's dispatch. A test sets `handler`."""

    def __init__(self, desk):
        self.desk = desk
        self.calls = []
        self.letters = []
        self.handler = lambda call: None

    def handle(self, call):
        self.calls.append(call)
        return self.handler(call)

    def deliver(self, letter):
        self.letters.append(letter)


class Replica:
    """A replica in an actor of its own, played by the test."""

    def __init__(self, rig, node, route):
        self.route = route
        self.address = Address(node, route.group)
        self.actor = Address(node, f"actor-of-{route.group}")
        self.inbox = asyncio.Queue()
        self._rig = rig

    def claim(self, nodes=None):
        self._announce(Routes([self.route], []), nodes)

    def withdraw(self, nodes=None):
        self._announce(Routes([], [self.route.group]), nodes)

    def answer(self, message, node=0):
        letter = Letter(
            self._rig.addresses[node], self.address, Channel.TRAFFIC, msgpack.encode(message)
        )
        self._rig.running[node].deliver(letter)

    async def next(self):
        async with asyncio.timeout(TIMEOUT_S):
            return await self.inbox.get()

    def drain(self):
        return [self.inbox.get_nowait() for _ in range(self.inbox.qsize())]

    def _announce(self, routes, nodes):
        for node in range(len(self._rig.running)) if nodes is None else nodes:
            to = self._rig.addresses[node]
            self._rig.running[node].deliver(
                Letter(to, self.actor, Channel.TRAFFIC, msgpack.encode(routes))
            )


class Rig(Server):
    """It is also the `Post` of all its gateways."""

    def __init__(self, nodes=1, token="", config=None, **limits):
        super().__init__(self, is_jetray=True)
        self.addresses = []
        self.running = []
        self.apis = []
        self.unlisted = set()
        self._nodes = nodes
        self._admission = Admission(token, **(config or {}))
        self._limits = Limits(**limits)
        self._replicas = {}
        self._cut = set()
        self._frozen = {}
        self._stack = AsyncExitStack()

    @property
    def ports(self):
        return [gateway.port for gateway in self.running]

    async def __aenter__(self):
        for _ in range(self._nodes):
            await self.add()
        await self.meshed()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()
        await super().__aexit__()

    async def add(self):
        address = Address(f"n{len(self.running)}", "gateway")
        settings = Settings(
            name=address.node, port=0, admission=self._admission, limits=self._limits
        )
        gateway = Gateway(address, self, settings, self._api)
        self._stack.push_async_callback(gateway.close)
        await gateway.start()
        self.addresses.append(address)
        self.running.append(gateway)
        self.directory_changed()

    async def reload(self, **config):
        for gateway in self.running:
            await gateway.reload(Admission(**config))

    async def meshed(self):
        others = len(self.running) - 1
        await eventually(lambda: all(each.status().peers == others for each in self.running))

    def directory_changed(self):
        for gateway in self.running:
            gateway.directory_changed()

    def stream(self, name, *subjects, node="n0", group=None, **fields):
        subjects = tuple(subject.encode() for subject in subjects)
        return self._replica(
            node, Route(group or name, "stream", ACCOUNT, name, "", subjects, **fields)
        )

    def consumer(self, stream, name, node="n0"):
        return self._replica(node, Route(f"{stream}-{name}", "consumer", ACCOUNT, stream, name))

    def cut(self, one, other):
        self._set_link(one, other, False)

    def mend(self, one, other):
        self._set_link(one, other, True)

    def freeze(self, node):
        """Letters to the gateway pile up, as if its process had been stopped."""
        self._frozen[self.addresses[node]] = []

    def thaw(self, node):
        for letter in self._frozen.pop(self.addresses[node]):
            self._arrive(letter)

    def piled_up(self, node):
        return self._frozen[self.addresses[node]]

    def send(self, letter, urgent=False):
        if letter.to in self._replicas:
            message = msgpack.decode(letter.data, type=ToReplica)
            self._replicas[letter.to].inbox.put_nowait(message)
        elif letter.to in self.addresses:
            asyncio.get_running_loop().call_soon(self._arrive, letter)

    def locate(self, address):
        if address in self.unlisted:
            return None
        return self._replicas[address].actor if address in self._replicas else address

    def nodes_of(self, box):
        return [address.node for address in self._replicas if address.box == box]

    def gateways(self):
        return [address for address in self.addresses if address not in self.unlisted]

    def name_of(self, node):
        return node

    def _api(self, desk):
        self.apis.append(Recorder(desk))
        return self.apis[-1]

    def _replica(self, node, route):
        replica = self._replicas[Address(node, route.group)] = Replica(self, node, route)
        replica.claim()
        return replica

    def _arrive(self, letter):
        if letter.to in self._frozen:
            self._frozen[letter.to].append(letter)
        elif (letter.sender, letter.to) not in self._cut:
            self.running[self.addresses.index(letter.to)].deliver(letter)

    def _set_link(self, one, other, up):
        for here, there in ((one, other), (other, one)):
            pair = self.addresses[here], self.addresses[there]
            (self._cut.discard if up else self._cut.add)(pair)
        for here, there in ((one, other), (other, one)):
            self.running[here].link_changed(self.addresses[there], up)
