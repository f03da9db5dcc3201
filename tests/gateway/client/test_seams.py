"""Drives each seam of the gateway with a second implementation, and with no socket."""

import asyncio

import pytest

from jetray.gateway.auth.authenticator import Identity
from jetray.gateway.auth.config import Account, User
from jetray.protocol.framing import Codec, MessageBatch, Subscribe
from tests.gateway.rig import Rig
from tests.support.waiting import eventually

LOGIN = b'CONNECT {"verbose":false,"user":"ann"}\r\nSUB a 1\r\nPING\r\n'
REFUSED = b"-ERR 'Authorization Violation'\r\n"


class Late:
    """Answers when the test says so, and until the test revokes."""

    def __init__(self):
        self.listeners, self.waiting, self.revoked = [], [], False

    async def answer(self):
        await eventually(lambda: self.waiting)
        self.waiting.pop()()

    def revoke(self):
        self.revoked = True
        for listener in self.listeners:
            listener()


class LateAuthenticator(Late):
    auth_required, tls_required, tls_verify = True, False, False

    def new_nonce(self):
        return ""

    def authenticate(self, options, nonce, tls, done):
        self.waiting.append(lambda: done(Identity("A", options.user, User())))

    def revalidate(self, identity, tls):
        return None if self.revoked else identity


class LateResolver(Late):
    domain = None

    def resolve(self, name, done):
        self.waiting.append(done)

    def find(self, name):
        return None if self.revoked else Account()


class LineCodec(Codec):
    """Each read is a subject to subscribe to, or a subject and a payload. So is each message."""

    def feed(self, data):
        self._words, self.has_input = data.split(), True

    def next(self):
        (subject, *payload), self.has_input = self._words, False
        if payload:
            return MessageBatch([subject], [b""], [b""], payload)
        return Subscribe(subject, b"", b"1")

    def encode(self, batch, spans):
        positions = (at for start, stop, _ in spans for at in range(start, stop))
        return b"".join(b"%b %b\n" % (batch.subjects[at], batch.payloads[at]) for at in positions)


@pytest.fixture
def seams():
    return LateAuthenticator(), LateResolver()


@pytest.fixture
async def rig(seams):
    async with Rig(listening=False, seams=seams, auth_timeout_s=3600) as rig:
        yield rig


async def test_clients_of_a_listener_in_memory_and_of_a_socket_reach_each_other():
    async with Rig() as rig:
        near, far = await rig.logged_in(then=b"SUB ask 1\r\n"), await rig.raw()
        await far.sub("answer")
        await far.pub("ask", b"?", reply="answer")
        await eventually(lambda: near.written == b"MSG ask 1 answer 1\r\n?\r\n")
        await near.send(b"PUB answer 1\r\n!\r\n")
        assert (await far.next_msg()).data == b"!"


@pytest.mark.parametrize("revoking", [0, 1])
async def test_a_client_waits_for_a_late_login_and_is_closed_when_that_is_revoked(
    rig, seams, revoking
):
    (gateway,), client = rig.running, rig.in_memory()
    sending = asyncio.create_task(client.send(LOGIN))
    for seam in seams:
        await eventually(lambda seam=seam: seam.waiting)
        assert (client.paused, gateway.status().subscriptions) == (True, 0)
        await seam.answer()
    await sending
    assert (client.writes[-1], gateway.status().subscriptions) == (b"PONG\r\n", 1)
    seams[revoking].revoke()
    assert (client.writes[-1], client.ended, gateway.status().subscriptions) == (REFUSED, True, 0)


@pytest.mark.parametrize("revoking", [0, 1])
async def test_a_revocation_during_the_login_refuses_it(rig, seams, revoking):
    client = rig.in_memory()
    client.connection.on_data(LOGIN)
    await seams[0].answer()
    seams[revoking].revoke()
    await seams[1].answer()
    assert client.written.endswith(REFUSED) and client.ended


async def test_a_client_that_has_left_before_the_answer_takes_no_place_in_its_account(rig, seams):
    client = rig.in_memory()
    client.connection.on_data(LOGIN)
    client.connection.on_closed()
    for seam in seams:
        await seam.answer()
    assert not rig.running[0].clients.account_connections


@pytest.mark.interpreted
async def test_clients_of_two_codecs_reach_each_other():
    async with Rig(listening=False) as rig:
        lines = rig.in_memory(codec=LineCodec())
        await lines.send(b"a")
        stock = await rig.logged_in(then=b"SUB a 1\r\n")
        await stock.send(b"PUB a 1\r\n1\r\nPUB a 1\r\n2\r\n")
        await lines.send(b"a 3")
        assert lines.written.replace(b"+OK\r\n", b"").endswith(b"a 1\na 2\na 3\n")
        assert stock.written == b"".join(b"MSG a 1 1\r\n%d\r\n" % n for n in (1, 2, 3))
