"""Logging in, over TLS too, and reloading who may. On uvloop, whose transports are its own."""

import asyncio
import base64
import functools
import socket
import ssl
import threading

import bcrypt
import nats
import nkeys
import pytest
import uvloop

from jetray.config import config_file
from jetray.gateway.auth.config import TlsConfig
from jetray.gateway.auth.users import PasswordChecker
from jetray.gateway.limits import PASSWORD_CHECKS
from tests.gateway.keys import Authority, new_nkey
from tests.gateway.rig import Rig
from tests.support.waiting import eventually

SEED, NKEY = new_nkey()
HASH = bcrypt.hashpw("pässword".encode(), bcrypt.gensalt(4)).decode()
USERS = f"""
token: owner
accounts:
  A:
    max_connections: 2
    users:
      plain: {{password: pw}}
      hashed: {{password: {HASH}}}
      bearer: {{token: tk}}
  B:
    users:
      signer: {{nkey: {NKEY}}}
"""
TLS = "tls: {cert_file: server.pem, key_file: server.key, %s}\n"


def on_uvloop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        uvloop.run(test(*arguments, **fixtures))

    return run


def auth_config(text, directory=None):
    parsed = config_file.parse(text, str(directory / "jetray.yaml") if directory else "config")
    return {key: getattr(parsed, key) for key in ("token", "accounts", "tls")}


def rig_of(text, directory=None, nodes=1, **limits):
    fields = auth_config(text, directory)
    return Rig(nodes, fields.pop("token"), fields, **limits)


async def account_of(rig, **options):
    """The account that a stock client lands in, or None if it is refused."""
    client = nats.NATS()

    async def ignore(_):
        pass

    try:
        await client.connect(
            rig.url, allow_reconnect=False, connect_timeout=20, error_cb=ignore, **options
        )
        # If its certificate is refused, nats-py connects, and a flush waits out its whole timeout.
        flushed = asyncio.create_task(client.flush())
        await eventually(lambda: flushed.done() or client.is_closed)
        if flushed.cancel():
            return None
        await flushed
    except (nats.errors.Error, OSError):
        return None
    else:
        return rig.running[0].clients.session(client.client_id).identity.account
    finally:
        await client.close()


@pytest.mark.parametrize(
    ("options", "account"),
    [
        ({"token": "owner"}, "$G"),
        ({"token": "tk"}, "A"),
        ({"user": "plain", "password": "pw"}, "A"),
        ({"user": "hashed", "password": "pässword"}, "A"),
        ({"nkeys_seed_str": SEED}, "B"),
        ({}, None),
        ({"token": "pw"}, None),
        ({"user": "plain", "password": "pW"}, None),
        ({"user": "hashed", "password": HASH}, None),
        ({"user": "hashed", "password": "x" * 100}, None),
        ({"user": "nobody", "password": "pässword"}, None),
        ({"user": "bearer", "password": "tk"}, None),
        ({"nkeys_seed_str": new_nkey()[0]}, None),
    ],
)
@on_uvloop
async def test_a_stock_client_lands_in_its_account_or_is_refused(options, account):
    async with rig_of(USERS, auth_timeout_s=20) as rig:
        assert await account_of(rig, **options) == account


@pytest.mark.parametrize(
    "options",
    [
        {"user": "signer"},
        {"user": "bearer", "pass": ""},
        {"nkey": NKEY},
        {"nkey": NKEY, "sig": "é"},
        {"nkey": "é", "sig": "AAAA"},
    ],
)
async def test_naming_a_user_proves_nothing(options):
    async with rig_of(USERS) as rig:
        with pytest.raises(ConnectionError, match="Authorization Violation"):
            await rig.raw(**options)


async def test_a_signature_is_good_for_one_connection_only():
    async with rig_of(USERS, auth_timeout_s=20) as rig:
        first = await rig.raw(handshake=False)
        signature = nkeys.from_seed(bytearray(SEED.encode())).sign(first.info["nonce"].encode())
        sig = base64.urlsafe_b64encode(signature).rstrip(b"=")
        with pytest.raises(ConnectionError, match="Authorization Violation"):
            await rig.raw(nkey=NKEY, sig=sig.decode())
        await first.send(b'CONNECT {"nkey":"%b","sig":"%b"}\r\n' % (NKEY.encode(), sig))
        assert await first.line() == b"+OK"


async def test_nothing_sent_behind_a_wrong_password_takes_effect():
    async with rig_of(USERS, auth_timeout_s=20) as rig:
        listener, intruder = await rig.raw(auth_token="tk"), await rig.raw(handshake=False)
        await listener.sub("a")
        await intruder.send(b'CONNECT {"user":"hashed","pass":"no"}\r\nPUB a 0\r\n\r\n')
        assert await intruder.line() == b"-ERR 'Authorization Violation'"
        assert await listener.received() == []


async def test_a_connection_cannot_change_its_user():
    async with rig_of(USERS) as rig:
        client = await rig.raw(auth_token="tk", protocol=0)
        await client.send(b'CONNECT {"user":"plain","pass":"pw"}\r\n')
        assert await client.line() == b"-ERR 'Authorization Violation'"


async def test_a_client_that_presents_nothing_may_be_a_user():
    async with rig_of(USERS + "      guest: {anonymous: true}") as rig:
        assert await account_of(rig) == "B"
        assert await account_of(rig, token="wrong") is None


async def test_an_account_has_only_so_many_connections():
    async with rig_of(USERS) as rig:
        first, _ = await rig.raw(auth_token="tk"), await rig.raw(auth_token="tk")
        with pytest.raises(ConnectionError, match="maximum account active connections"):
            await rig.raw(auth_token="tk")
        assert await account_of(rig, token="owner") == "$G"
        await first.close()
        await eventually(lambda: account_of(rig, token="tk"))


async def test_a_flood_of_passwords_is_bounded_and_spares_those_already_known(monkeypatch):
    passwords, go_on = PasswordChecker(), threading.Event()
    assert await passwords.check("pässword", HASH)
    monkeypatch.setattr(bcrypt, "checkpw", lambda *_: not go_on.wait())
    flood = [passwords.check(str(n), HASH) for n in range(PASSWORD_CHECKS)]
    assert passwords.check("one more", HASH) is False
    assert passwords.check("pässword", HASH) is True
    go_on.set()
    assert not any(await asyncio.gather(*flood))
    passwords.close()


@pytest.mark.parametrize("first", [False, True])
@on_uvloop
async def test_messages_travel_over_tls(tmp_path, first):
    authority = Authority(tmp_path)
    async with rig_of(TLS % f"handshake_first: {first}, timeout: 20", tmp_path) as rig:
        client = await rig.connect(tls=authority.client(), tls_handshake_first=first)
        subscription = await client.subscribe("a")
        for number in range(30):
            await client.publish("a", bytes([number]) * 500_000)
        for number in range(30):
            assert (await subscription.next_msg(20)).data == bytes([number]) * 500_000


@pytest.mark.parametrize("first", [False, True])
@on_uvloop
async def test_what_a_paused_client_sends_over_tls_before_it_closes_is_delivered(tmp_path, first):
    authority = Authority(tmp_path)
    async with rig_of(TLS % f"handshake_first: {first}, timeout: 20", tmp_path) as rig:
        reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
        if not first:
            await reader.readline()
        await writer.start_tls(authority.client(), server_hostname="127.0.0.1")
        writer.write(b'CONNECT {"verbose":false}\r\nPING\r\n')
        await reader.readuntil(b"PONG\r\n")
        (leaving,) = rig.running[0].clients.sessions()
        client = await rig.connect(tls=authority.client(), tls_handshake_first=first)
        subscription = await client.subscribe("a")
        await client.flush()
        leaving.reading.pause()
        writer.write(b"PUB a 1\r\nx\r\n")
        await client.flush()
        with writer.get_extra_info("socket").dup() as same:
            same.shutdown(socket.SHUT_WR)
        for _ in range(3):  # loop turns in which the gateway could read up to the end
            await client.flush()
        leaving.reading.resume()
        assert (await subscription.next_msg(5)).data == b"x"
        writer.transport.abort()


@on_uvloop
async def test_plain_text_gets_nothing_but_info_and_leaves_nothing_behind(tmp_path):
    Authority(tmp_path)
    async with rig_of(TLS % "timeout: 20", tmp_path) as rig:
        client = await rig.raw(handshake=False)
        assert client.info["tls_required"]
        await client.send(b"CONNECT {}\r\nSUB a 1\r\nPING\r\n")
        assert await client.line() is None
        await eventually(lambda: rig.running[0].status().connections == 0)


@on_uvloop
async def test_a_handshake_that_never_starts_is_ended(tmp_path):
    Authority(tmp_path)
    async with rig_of(TLS % "timeout: 10ms", tmp_path) as rig:
        assert await (await rig.raw(handshake=False)).line() is None
        await eventually(lambda: rig.running[0].status().connections == 0)


@on_uvloop
async def test_a_slow_consumer_is_cut_off_over_tls_too(tmp_path):
    authority, text = Authority(tmp_path), TLS % "handshake_first: true, timeout: 20"
    async with rig_of(text, tmp_path, max_pending=1 << 20) as rig:
        _, writer = await asyncio.open_connection("127.0.0.1", rig.port, ssl=authority.client())
        writer.write(b"SUB a 1\r\n")
        await eventually(lambda: rig.running[0].status().subscriptions)
        publisher = await rig.connect(tls=authority.client(), tls_handshake_first=True)
        for _ in range(300):
            await publisher.publish("a", b"x" * 100_000)
        await eventually(lambda: rig.running[0].status().slow_consumers == 1)
        await publisher.flush()
        writer.transport.abort()


@pytest.mark.parametrize("verify", [False, True])
@on_uvloop
async def test_a_certificate_logs_its_user_in(tmp_path, verify):
    (tmp_path / "other").mkdir()
    authority, other = Authority(tmp_path), Authority(tmp_path / "other")
    users = USERS + "      device: {certificate: device@example.org}\n"
    text = users + TLS % f"ca_file: ca.pem, verify: {verify}, timeout: 20"
    async with rig_of(text, tmp_path, auth_timeout_s=20) as rig:
        assert await account_of(rig, tls=authority.client("device@example.org")) == "B"
        assert await account_of(rig, tls=authority.client("else@example.org")) is None
        assert await account_of(rig, tls=authority.client("device@example.org", other)) is None
        assert await account_of(rig, tls=authority.client("else@example.org"), token="tk") == "A"
        assert await account_of(rig, tls=authority.client(), token="tk") == (
            None if verify else "A"
        )


@pytest.mark.parametrize(
    "change",
    [
        ("plain: {password: pw}", "other: {password: pw}"),
        ("password: pw", "password: new"),
        ("  A:", "  RENAMED:"),
    ],
)
async def test_a_reload_closes_a_revoked_user_and_no_other(change):
    async with rig_of(USERS) as rig:
        revoked = await rig.raw(user="plain", protocol=0, **{"pass": "pw"})
        kept = await rig.raw(auth_token="owner")
        await rig.reload(**auth_config(USERS.replace(*change)))
        assert await revoked.line() == b"-ERR 'Authorization Violation'"
        await kept.flush()


async def test_a_reload_that_brings_the_first_user_closes_those_who_showed_nothing():
    async with Rig() as rig:
        client = await rig.raw(protocol=0)
        await rig.reload(**auth_config(USERS))
        assert await client.line() == b"-ERR 'Authorization Violation'"


@pytest.mark.parametrize("first", [False, True])
@on_uvloop
async def test_a_reload_brings_new_certificates_and_a_bad_one_changes_nothing(tmp_path, first):
    old, text = Authority(tmp_path), TLS % f"handshake_first: {first}, timeout: 20"
    async with rig_of(text, tmp_path) as rig:
        staying = await rig.connect(tls=old.client(), tls_handshake_first=first)
        new = Authority(tmp_path)
        await rig.reload(**auth_config(text, tmp_path))
        with pytest.raises(ValueError, match="cert_file"):
            await rig.reload(token="never", tls=TlsConfig("missing.pem", "missing.key"))
        assert await account_of(rig, tls=new.client(), tls_handshake_first=first) == "$G"
        with pytest.raises(ssl.SSLCertVerificationError):
            reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
            _ = first or await reader.readline()
            await writer.start_tls(old.client(), server_hostname="127.0.0.1")
        await staying.flush()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("accounts:\n  A:\n    users:\n      u: {}", "3: accounts.A: u needs a password"),
        ("accounts: {A: {users: {u: {token: t, password: p}}}}", "users.u: takes only one"),
        pytest.param(
            f"accounts: {{A: {{users: {{u: {{nkey: {SEED}}}}}}}}}",
            "expected a user's public NKey",
            id="a seed for a key",
        ),
        pytest.param(
            f"accounts: {{A: {{users: {{u: {{password: {HASH[:-1]}}}}}}}}}",
            "not a whole bcrypt",
            id="a cut hash",
        ),
        ("accounts: {A: {users: {u: {token: t}}}, B: {users: {u: {token: v}}}}", "more than one"),
        ("token: t\naccounts: {A: {users: {u: {token: t}}}}", "u cannot be told apart"),
        ("accounts: {A: {users: {u: {certificate: c}}}}", "needs tls.ca_file"),
        ("link_secret: short", "at least 16 characters"),
        ("accounts: {A.B: {}}", "'A.B' is not"),
        ("accounts: {A: {users: {u: {permissions: {publish: {deny: a..b}}}}}}", "valid subject"),
        ("accounts: {A: {users: {u: {permissions: {responses: {max: 1}}}}}}", "adds nothing"),
        ("\n\ntls: {cert_file: a.pem, key_file: a.key}", "3: tls: cannot use the cert_file"),
        ("tls: {verify: true}", "verify needs a ca_file"),
        ("token: ${file:/no/such/file}", "token: /no/such/file: No such file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_no_secret(text, problem):
    with pytest.raises(config_file.ConfigError) as caught:
        config_file.parse(text)
    assert problem in str(caught.value)
    assert SEED not in str(caught.value) and HASH[:-1] not in str(caught.value)


def test_secrets_come_from_files_as_editors_save_them_and_are_never_shown(tmp_path):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbfhunter2\r\n")
    (tmp_path / "c.yaml").write_text("accounts: {A: {users: {u: {password: '${file:secret}'}}}}")
    loaded = config_file.load(tmp_path / "c.yaml")
    assert loaded.accounts["A"].users["u"].password == "hunter2"
    assert "hunter2" not in config_file.dump(loaded) + repr(loaded.accounts) + repr(loaded.auth)


@pytest.mark.parametrize("change", ["another authority", "one more authority", "verify"])
@on_uvloop
async def test_a_reload_closes_those_whose_certificates_no_longer_count(tmp_path, change):
    (tmp_path / "other").mkdir()
    authority, _ = Authority(tmp_path), Authority(tmp_path / "other")
    users = USERS + "      device: {certificate: device@example.org}\n"
    text = users + TLS % "ca_file: ca.pem, verify: false, timeout: 20"
    async with rig_of(text, tmp_path, auth_timeout_s=20) as rig:
        device = await rig.connect(
            tls=authority.client("device@example.org"), allow_reconnect=False
        )
        bearer = await rig.connect(tls=authority.client(), token="tk", allow_reconnect=False)
        file, other = tmp_path / "ca.pem", (tmp_path / "other" / "ca.pem").read_text()
        if change == "verify":
            text = text.replace("false", "true")
        else:
            file.write_text(other if change == "another authority" else other + file.read_text())
        await rig.reload(**auth_config(text, tmp_path))
        revoked = {"verify": bearer, "another authority": device}.get(change)
        for client in (device, bearer):
            await (eventually(lambda: revoked.is_closed) if client is revoked else client.flush())
