"""Users, accounts and reloading on a whole cluster, with stock clients and the CLI."""

import asyncio
import re
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from jetray.actors.admin_client import ACCESS_FILE, ClusterAccess, read_access
from jetray.actors.data_dir import identity
from jetray.backup.format.archive import ArchivedConsumer, ArchivedConsumerState, SequencePair
from jetray.cli.cluster.nodes import node
from jetray.cli.configuration import reload
from jetray.cli.group import group
from jetray.config import config_file
from tests.backup.samples import archive
from tests.cluster import Cluster
from tests.gateway.auth.test_authentication import SEED, TLS, USERS
from tests.gateway.keys import Authority
from tests.support.servers import Server
from tests.support.waiting import eventually

PATIENT = "gateway: {auth_timeout: 20}\n"  # so that a busy machine fails no login
UNMONITORED = "monitor_port_offset: 0\n"  # as `Cluster` runs
EVERY_METHOD = USERS.replace("max_connections: 2", "system: true")
EVERY_METHOD += "      device: {certificate: device@example.org}\n" + PATIENT
TENANTS = """
accounts:
  A: {users: {a: {token: a}}, jetstream: {max_streams: 1}}
  B: {users: {b: {token: b}}}
"""
LIMITED = """
accounts:
  A:
    jetstream: {max_storage: 1MB, max_consumers: 2}
    users:
      free: {token: free}
      limited:
        token: limited
        permissions: {publish: {deny: denied}, subscribe: {deny: secret.>}}
"""


@asynccontextmanager
async def running(directory, text, nodes=1):
    """Run a cluster with the config `text`, and write the access file that the CLI needs."""
    parsed = config_file.parse(text, str(directory / "jetray.yaml"))
    async with (
        Cluster(directory, nodes, parsed) as cluster,
        Server(cluster, is_jetray=True) as server,
    ):
        spec = cluster.machines[-1].spec
        access = ClusterAccess(
            identity.FORMAT, spec.credentials, list(spec.seeds), cluster.urls, ""
        )
        identity.write_json(directory / ACCESS_FILE, access)
        yield cluster, server


async def run(command, *arguments):
    arguments = list(map(str, arguments))
    return await asyncio.to_thread(CliRunner().invoke, command, arguments, catch_exceptions=False)


async def admitted(server, token, node=0):
    """Whether a node accepts the token, or None while its gateway is not listening."""
    try:
        await server.raw(node, auth_token=token)
    except ConnectionError as error:
        return False if "Authorization Violation" in str(error) else None
    return True


def with_keys(directory, first):
    Authority(directory).issue("device", "device@example.org")
    (directory / "user.nk").write_text(f"{SEED}\n")
    return EVERY_METHOD + TLS % f"ca_file: ca.pem, handshake_first: {first}, timeout: 20"


@pytest.mark.parametrize("first", [False, True])
async def test_the_go_client_logs_in_by_each_method(tmp_path, go, first):
    async with running(tmp_path, with_keys(tmp_path, first)) as (_, server):
        accounts = await go("login", server.url, str(tmp_path), "first" if first else "later")
    assert accounts.split() == ["A", "A", "A", "B", "B"]


async def test_the_cli_logs_in_by_each_method_and_only_the_system_account_operates(tmp_path):
    async with running(tmp_path, with_keys(tmp_path, True)) as (_, server):
        common = "list", "--server", server.url, "--tlsca", tmp_path / "ca.pem", "--tlsfirst"
        device = "--tlscert", tmp_path / "device.pem", "--tlskey", tmp_path / "device.key"
        for login, expected in [
            (("--token", "owner"), "n1"),
            (("--user", "tk"), "n1"),
            (("--user", "plain", "--password", "pw"), "n1"),
            (("--nkey", tmp_path / "user.nk"), "only an operator may"),
            (device, "only an operator may"),
            (("--nkey", tmp_path / "ca.pem"), "holds no user's NKey seed"),
        ]:
            assert expected in (await run(node, *common, *login)).output


async def test_accounts_have_streams_of_their_own_within_their_limits(tmp_path):
    async with running(tmp_path, TENANTS + PATIENT) as (_, server):
        a, b = await server.raw(auth_token="a"), await server.raw(auth_token="b")
        await b.sub("$JS.EVENT.ADVISORY.STREAM.>")
        await a.api("STREAM.CREATE.S", {"name": "S", "subjects": ["s"]})
        await a.api("CONSUMER.CREATE.S.C", {"stream_name": "S", "config": {"durable_name": "C"}})
        await a.request("s", b"of a")
        assert (await a.api("STREAM.CREATE.T", {"name": "T"}))["error"]["err_code"] == 10027

        assert not (await b.api("STREAM.NAMES"))["streams"]
        assert (await b.api("INFO"))["streams"] == 0
        for action in ("STREAM.INFO.S", "STREAM.DELETE.S", "CONSUMER.INFO.S.C"):
            assert (await b.api(action))["error"]["err_code"] == 10059
        assert await b.received() == []
        await b.api("STREAM.CREATE.S", {"name": "S", "subjects": ["s"]})
        assert (await b.request("s", b"of b")).json()["seq"] == 1
        assert (await a.request("$JS.API.CONSUMER.MSG.NEXT.S.C")).data == b"of a"


async def test_a_reload_revokes_on_every_node_and_outlives_their_actors(tmp_path):
    file = tmp_path / "new.yaml"
    async with running(tmp_path, TENANTS + PATIENT, nodes=2) as (cluster, server):
        revoked = await server.raw(1, auth_token="b", protocol=0)
        file.write_text(TENANTS.replace("token: b", "tokken: c"))
        with pytest.raises(config_file.ConfigError, match=r"new.yaml:4: accounts.B.users.b.tokken"):
            await run(reload, file, "--data", tmp_path)
        file.write_text("")
        assert "would let anyone in" in (await run(reload, file, "--data", tmp_path)).output
        await revoked.flush()

        file.write_text(TENANTS.replace("token: b", "token: c") + PATIENT + UNMONITORED)
        assert (await run(reload, file, "--data", tmp_path)).output == "Reloaded 2 of 2 nodes\n"
        assert await revoked.line() == b"-ERR 'Authorization Violation'"
        await cluster.crash(1)
        await cluster.start(1)
        assert [await admitted(server, token, 1) for token in "abc"] == [True, False, True]


async def test_on_hosts_a_reload_with_no_logins_removes_the_users_and_keeps_the_token(tmp_path):
    empty, usual = tmp_path / "empty.yaml", tmp_path / "jetray.yaml"
    empty.write_text(PATIENT)
    usual.write_text(TENANTS + PATIENT)
    async with running(tmp_path, "token: owner" + TENANTS + PATIENT) as (_, server):
        access = replace(read_access(tmp_path), token="owner")  # as the head writes it
        identity.write_json(tmp_path / ACCESS_FILE, access)
        assert (await run(reload, empty, "--data", tmp_path)).exit_code == 0
        await eventually(lambda: is_refused(server, "a"))
        assert [await admitted(server, token) for token in ("owner", "")] == [True, False]
        assert (await run(reload, usual, "--data", tmp_path)).exit_code == 0
        await eventually(lambda: admitted(server, "a"))
        assert await admitted(server, "owner")


async def is_refused(server, token):
    return await admitted(server, token) is False


@pytest.mark.parametrize("rule", ["publish", "subscribe"])
async def test_a_command_reports_a_permissions_violation_without_waiting(tmp_path, rule):
    users = TENANTS.replace("token: a", f"token: a, permissions: {{{rule}: {{allow: []}}}}")
    async with running(tmp_path, users + PATIENT) as (_, server):
        for command in (group, "keys", "S", "C"), (group, "replay", "S", "C"), (node, "list"):
            outcome = await run(*command, "--server", server.url, "--token", "a")
            assert outcome.exit_code == 1 and "permissions violation" in outcome.output
            assert "may have been replayed" not in outcome.output


async def test_a_node_that_is_down_is_named_and_the_others_reload(tmp_path):
    file = tmp_path / "new.yaml"
    file.write_text(TENANTS.replace("token: b", "token: c"))
    async with running(tmp_path, TENANTS + PATIENT, nodes=2) as (cluster, server):
        await cluster.crash(1)
        outcome = await run(reload, file, "--data", tmp_path)
        assert outcome.exit_code == 1 and f"{cluster.urls[1]}: no answer" in outcome.output
        await eventually(lambda: admitted(server, "c"))


async def restore(client, consumers=(), payload=b"x", name="S"):
    """Restore a backup of one message. Returns the error's description, or None on success."""
    config = {"name": name, "max_bytes": 1000}
    begun = await client.api(f"STREAM.RESTORE.{name}", {"config": config})
    state = ArchivedConsumerState(SequencePair(), SequencePair())
    saved = {
        f"c{n}": ArchivedConsumer(each | {"name": f"c{n}"}, state)
        for n, each in enumerate(consumers)
    }
    to = begun["deliver_subject"]
    answer = await client.request(to, archive([(1, 1, b"a", b"", payload)], saved))
    answer = answer if answer.data else await client.request(to)
    return answer.json().get("error", {}).get("description")


async def test_a_backups_consumers_are_bound_by_the_rules_of_whoever_restores_it(tmp_path):
    async with running(tmp_path, LIMITED + PATIENT) as (_, server):
        client = await server.raw(auth_token="limited")
        dead = {"ack_policy": "explicit", "metadata": {"jetray.dead_letter": "denied"}}
        for consumer in (dead, {"deliver_subject": "denied"}):
            assert 'Publish to "denied"' in await restore(client, [consumer])
        assert await restore(client, [{"deliver_subject": "open"}]) is None


async def test_a_restore_stays_within_its_accounts_limits(tmp_path):
    async with running(tmp_path, LIMITED + PATIENT) as (_, server):
        client = await server.raw(auth_token="free")
        assert "more than max_bytes" in await restore(client, payload=bytes(1001))
        assert "maximum consumers" in await restore(client, [{}] * 3)
        assert await restore(client, [{}] * 2) is None
        begun = [
            await client.api(f"STREAM.RESTORE.{name}", {"config": {"max_bytes": 1_000_000}})
            for name in "TTU"
        ]
        assert ["error" in each for each in begun] == [False, False, True]


async def test_what_is_denied_cannot_be_read_from_a_copy(tmp_path):
    renamed = {"src": "in.>", "dest": "secret.>"}
    streams = {
        "SECRET": {"subjects": ["secret.>", "public.>"]},
        "MIRROR": {"mirror": {"name": "SECRET"}},
        "FURTHER": {"sources": [{"name": "MIRROR"}]},
        "FILTERED": {"sources": [{"name": "SECRET", "filter_subject": "secret.a"}]},
        "RENAMED": {"subjects": ["in.>"], "subject_transform": renamed},
        "PUBLIC": {"sources": [{"name": "SECRET", "filter_subject": "public.>"}]},
    }
    async with running(tmp_path, LIMITED + PATIENT) as (_, server):
        free, client = await server.raw(auth_token="free"), await server.raw(auth_token="limited")
        for name, fields in streams.items():
            made = await free.api(
                f"STREAM.CREATE.{name}", fields | {"name": name, "max_bytes": 999}
            )
            assert "error" not in made
            await client.pub(f"$JS.API.STREAM.MSG.GET.{name}", {"seq": 1})
            assert bool(await client.violations()) == (name != "PUBLIC"), name


async def test_no_secret_reaches_a_log_or_a_status(tmp_path, caplog):
    caplog.set_level("DEBUG")
    users = "accounts: {A: {users: {u: {password: sesame-u}}}}\n"
    text = f"token: sesame-token\nlink_secret: sesame-between-actors\n{users}{PATIENT}"
    async with running(tmp_path, text) as (cluster, server):
        owner = await server.raw(auth_token="sesame-token")
        await server.raw(user="u", **{"pass": "sesame-u"})
        assert await admitted(server, "sesame-mistyped") is False
        for line in (b'CONNECT {"pass":"sesame-u",}', b'CONECT {"pass":"sesame-u"}'):
            client = await server.raw(handshake=False)
            await client.send(line + b"\r\n")
            while not (await client.line()).startswith(b"-ERR"):
                pass
        asked = ["$JETRAY.STATUS", "$JETRAY.CLUSTER.INFO", "$SYS.REQ.USER.INFO"]
        asked += [f"$SYS.REQ.SERVER.PING.{name}" for name in ("VARZ", "CONNZ", "JSZ")]
        shown = [(await owner.request(subject)).json() for subject in asked]
        shown += [await cluster.status(), cluster.machines[0].spec]
    assert "Authorization Violation" in caplog.text and "sesame" not in f"{caplog.text} {shown}"


def test_the_example_in_the_docs_is_valid(tmp_path):
    page = (Path(__file__).parents[3] / "docs/operations/security.md").read_text()
    Authority(tmp_path)
    (tmp_path / "billing.token").write_text("t")
    _, example = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    env = {"SHOP_PASSWORD": "p", "JETRAY_TOKEN": "owner"}
    parsed = config_file.parse(example, str(tmp_path / "jetray.yaml"), env)
    assert parsed.accounts["RETAIL"].jetstream.max_storage == 100 << 30
