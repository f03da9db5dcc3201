"""The same bytes go to a gateway and to nats-server, and the same bytes must come back."""

import asyncio
import re
from contextlib import suppress

import pytest

from loadtest.brokers import NatsServer
from tests.gateway.rig import Rig
from tests.support import tools
from tests.support.waiting import TIMEOUT_S, eventually

LIMITS = {"max_payload": 1024, "max_subscriptions": 5, "max_subscription_tokens": 4}


def connect(**options):
    options = {"verbose": False, "headers": True, "no_responders": True, "protocol": 1} | options
    fields = ",".join(f'"{name}":{str(value).lower()}' for name, value in options.items())
    return b"CONNECT {%b}\r\n" % fields.encode()


C = connect()
HEAD = b"NATS/1.0\r\nA: b\r\n\r\n"
HPUB = b"HPUB a r 18 19\r\n" + HEAD + b"x\r\n"
PUB = b"PUB a 1\r\nx\r\n"

SAME = {
    "no connect": b"SUB a 1\r\n" + PUB + b"UNSUB 1\r\n",
    "empty connect": b"CONNECT{}\r\n",
    "null and unknown options": b'CONNECT {"verbose":false,"name":null,"x":[1]}\r\n',
    "option in capitals": b'CONNECT {"VERBOSE":false}\r\n',
    "second connect": C + b"SUB a 1\r\n" + connect(verbose=True) + PUB,
    "subscription before connect": b"SUB a 1\r\n" + C + PUB,
    "verbose": connect(verbose=True) + b"SUB a 1\r\nSUB a 1\r\n" + PUB * 2 + b"UNSUB 9\r\n",
    "verbose no responders": connect(verbose=True) + b"SUB r 1\r\nPUB a r 0\r\n\r\n",
    "verbose bad subject": connect(verbose=True) + b"SUB a..b 1\r\nPUB a. 0\r\n\r\n",
    "protocol 0": connect(protocol=0),
    "protocol 2": connect(protocol=2),
    "no responders without headers": connect(headers=False),
    "lower case and tabs": C + b"sub\ta  1\r\npub \ta\t r  1 \r\nx\r\nunsub  1\r\n" + PUB,
    "bare line feeds": C + b"SUB a 1\nPUB a 1\nx\r\n",
    "payload like a frame": C + b"SUB a 1\r\nPUB a 12\r\n" + PUB + b"\r\n",
    "headers": C + b"SUB a 1\r\n" + HPUB,
    "empty header": C + b"SUB a 1\r\nHPUB a 0 1\r\nx\r\n",
    "header without payload": C + b"SUB a 1\r\nHPUB a 18 18\r\n" + HEAD + b"\r\n",
    "header of any bytes": C + b"SUB a 1\r\nHPUB a 2 3\r\n??x\r\n",
    "star": C + b"SUB a.*.c 1\r\nPUB a.b.c 0\r\n\r\nPUB a.b 0\r\n\r\nPUB a.b.c.d 0\r\n\r\n",
    "tail": C + b"SUB a.> 1\r\nPUB a 0\r\n\r\nPUB a.b 0\r\n\r\nPUB a.b.c 0\r\n\r\n",
    "wildcards within tokens": C + b"SUB *a.>b 1\r\nPUB *a.>b 0\r\n\r\nPUB xa.xb 0\r\n\r\n",
    "bytes in subjects": C + b"SUB \xff.\x01 \xfe\r\nPUB \xff.\x01 \xfd 0\r\n\r\n",
    "bad filters": C + b"SUB a..b 1\r\nSUB .a 2\r\nSUB a.>.b 3\r\nSUB a. 4\r\n",
    "pedantic": C + b"SUB a.> 1\r\nPUB a..b 0\r\n\r\nPUB a.* 0\r\n\r\nPUB a.> 0\r\n\r\n",
    "lax": connect(pedantic=False) + b"SUB a.> 1\r\nPUB a..b 0\r\n\r\nPUB a.* 0\r\n\r\n",
    "repeated sid": C + b"SUB b 1\r\nSUB a 1\r\n" + PUB,
    "sid used again": C + b"SUB b 1\r\nUNSUB 1\r\nSUB a 1\r\n" + PUB,
    "queue": C + b"SUB a q 1\r\n" + PUB * 3,
    "auto-unsubscribe": C + b"SUB a 1\r\n" + PUB + b"UNSUB 1 3\r\n" + PUB * 5,
    "auto-unsubscribe passed": C + b"SUB a 1\r\n" + PUB * 2 + b"UNSUB 1 2\r\n" + PUB,
    "auto-unsubscribe raised": C + b"SUB a 1\r\nUNSUB 1 1\r\nUNSUB 1 2\r\n" + PUB * 3,
    "auto-unsubscribe in a queue": C + b"SUB a q 1\r\nUNSUB 1 2\r\n" + PUB * 4,
    "auto-unsubscribe then 503": C + b"SUB r 2\r\nSUB a 1\r\nUNSUB 1 1\r\n" + HPUB * 3,
    "unsubscribe with a bad count": C + b"SUB a 1\r\nUNSUB 1 x\r\n" + PUB,
    "no echo": connect(echo=False) + b"SUB a 1\r\nSUB a q 2\r\nSUB r 3\r\n" + HPUB,
    "no responders": C + b"SUB r.* 1\r\nPUB a r.1 0\r\n\r\nPUB b r.2 0\r\n\r\nPUB c x 0\r\n\r\n",
    "no responders to a queue": C + b"SUB r q 1\r\nPUB a r 0\r\n\r\n",
    "no responders unasked": connect(no_responders=False) + b"SUB r 1\r\nPUB a r 0\r\n\r\n",
    "no such consumer": C
    + b"SUB r 1\r\nPUB $JS.API.CONSUMER.MSG.NEXT.S.C r 0\r\n\r\n"
    + b"PUB $JS.ACK.S.C.1.1.1.1.1 r 0\r\n\r\n",
    "reserved reply": C + b"SUB a 1\r\nPUB a $JS.API.INFO 0\r\n\r\nPUB a $X 0\r\n\r\n",
    "too many subscriptions": C + b"".join(b"SUB a %d\r\n" % sid for sid in range(6)),
    "too many tokens": C + b"SUB a.b.c.d 1\r\nSUB a.b.c.d.e 2\r\n",
    "largest payload": C + b"SUB a 1\r\nPUB a 1024\r\n" + b"x" * 1024 + b"\r\n",
    "payload too large": C + b"PUB a 1025\r\n",
    "headers count as payload": C + b"HPUB a 1000 1025\r\n",
    "longest line": C + b"SUB " + b"a" * 4094 + b" 1\r\n",
    "line too long": C + b"SUB " + b"a" * 4095 + b" 1\r\n",
    "publish line too long": C + b"PUB " + b"a" * 4095 + b" 0\r\n\r\n",
    "unknown verb": C + b"HELLO\r\n",
    "empty line": C + b"\r\n",
    "verb without arguments": C + b"PUB\r\n",
    "payload longer than said": C + b"PUB a 1\r\nxy\r\n",
    "payload ends in a bare line feed": C + b"PUB a 1\r\nx\n",
    "ignored verbs": C + b"INFO {}\r\n+OK\r\nPONG\r\n",
    "error from the client": C + b"-ERR 'x'\r\n",
}

# nats-server hangs up on these without a word.
EXPLAINED = {
    "publish without a size": (C + b"PUB a\r\n", b"a publish takes"),
    "publish with too much": (C + b"PUB a b c 1\r\nx\r\n", b"a publish takes"),
    "size is no number": (C + b"PUB a x\r\n", b"bad or missing size"),
    "size is negative": (C + b"PUB a -1\r\n", b"bad or missing size"),
    "size has ten digits": (C + b"PUB a 9999999999\r\n", b"bad or missing size"),
    "header larger than the whole": (C + b"HPUB a 2 1\r\nx\r\n", b"bad or missing size"),
    "headers not asked for": (b'CONNECT {"verbose":false}\r\n' + HPUB, b"headers not supported"),
    "subscribe without a sid": (C + b"SUB a\r\n", b"SUB takes"),
    "unsubscribe with too much": (C + b"UNSUB 1 2 3\r\n", b"UNSUB takes"),
    "connect is no JSON": (b"CONNECT {\r\n", b"CONNECT"),
    "connect is deep": (b"CONNECT " + b'{"a":' * 800 + b"\r\n", b"CONNECT"),
    "option of the wrong type": (b'CONNECT {"verbose":1}\r\n', b"verbose"),
}

WITH_TOKEN = {
    "right": b'CONNECT {"auth_token":"s3cret"}\r\n',
    "wrong": b'CONNECT {"auth_token":"s3cre\\u00e9"}\r\n',
    "none": C,
    "no connect": PUB,
    "garbage": b"x",
}


class GuardedNatsServer(NatsServer):
    def _wait_until_ready(self):
        """The usual probe has no token."""


@pytest.fixture(scope="module")
def nats_port(tmp_path_factory):
    tools.pinned("nats-server")
    limits = "".join(f"{name}: {value}\n" for name, value in LIMITS.items())
    with NatsServer(tmp_path_factory.mktemp("nats"), config=limits) as broker:
        yield broker.ports[0]


async def answer(port, data):
    """All that comes up to the answer to a second PING, or until the server hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    received = b""
    try:
        async with asyncio.timeout(TIMEOUT_S):
            writer.write(data + b"PING\r\nPING\r\n")
            while received.count(b"PONG\r\n") < 2 and (more := await reader.read(1 << 16)):
                received += more
            if received.count(b"PONG\r\n") == 2:
                # This ends the subscriptions. After a mere close, the next case might meet them.
                writer.write(b"CONNECT {}\r\nPING\r\n")
                with suppress(asyncio.IncompleteReadError):  # where a login is required
                    await reader.readuntil(b"PONG\r\n")
    finally:
        writer.close()
    return re.sub(rb"INFO {.*} \r\n", b"INFO\r\n", received)


@pytest.mark.parametrize("case", SAME)
async def test_the_answer_is_nats_servers(nats_port, case):
    async with Rig(**LIMITS) as rig:
        assert await answer(rig.port, SAME[case]) == await answer(nats_port, SAME[case])


@pytest.mark.parametrize("case", EXPLAINED)
async def test_a_malformed_frame_is_explained_and_ends_only_its_connection(nats_port, case):
    data, cause = EXPLAINED[case]
    assert await answer(nats_port, data) == b"INFO\r\n"
    async with Rig(**LIMITS) as rig:
        bystander = await rig.raw()
        assert re.fullmatch(rb"INFO\r\n-ERR '.*%b.*'\r\n" % cause, await answer(rig.port, data))
        await bystander.flush()


@pytest.mark.parametrize("case", WITH_TOKEN)
async def test_a_token_is_checked_as_nats_server_does(tmp_path, case):
    data = WITH_TOKEN[case]
    tools.pinned("nats-server")
    with GuardedNatsServer(tmp_path, config="authorization {token: s3cret}") as theirs:
        await eventually(lambda: "Server is ready" in theirs.log.read_text())
        async with Rig(token="s3cret") as rig:
            assert await answer(rig.port, data) == await answer(theirs.ports[0], data)
