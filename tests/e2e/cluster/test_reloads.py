"""A reloaded auth config reaches nodes that were down, and survives a restart."""

from pathlib import Path

import click
import pytest
from msgspec.structs import replace

from jetray.actors.admin_client import ACCESS_FILE, AdminClient, read_access
from jetray.actors.data_dir import auth_record, identity
from jetray.cli.cluster.status import status
from jetray.cli.configuration import reload
from jetray.config import config_file
from jetray.gateway.auth.live import LiveAuth
from tests.e2e.cluster.test_security import PATIENT, TENANTS, UNMONITORED, admitted, run, running
from tests.gateway.keys import Authority
from tests.support.waiting import eventually

BEFORE = TENANTS + PATIENT + UNMONITORED
AFTER = BEFORE.replace("token: b", "token: c")


async def reload_with(directory, text=AFTER):
    (directory / "new.yaml").write_text(text)
    return await run(reload, directory / "new.yaml", "--data", directory)


async def is_revoked(server, node):
    return [await admitted(server, token, node) for token in "bc"] == [False, True]


async def behind(cluster):
    return [node.name for node in (await cluster.status()).nodes if node.auth_behind]


async def test_a_gateway_whose_node_actor_is_down_revokes_and_stays_so_when_it_returns(tmp_path):
    async with running(tmp_path, BEFORE, nodes=2) as (cluster, server):
        revoked = await server.raw(1, auth_token="b", protocol=0)
        await cluster.kill(1, "node")
        assert (await reload_with(tmp_path)).output.startswith("Reloaded 1 of 2 nodes\n")
        assert await revoked.line() == b"-ERR 'Authorization Violation'"

        await cluster.crash(0)  # so that only its own gateway can tell the node actor
        await cluster.start(1, wait=False)
        await eventually(lambda: Path(cluster.machines[1].spec.run_dir, "reloaded.json").exists())
        await cluster.kill(1, "gateway")
        await eventually(lambda: is_revoked(server, 1))


async def test_a_node_that_returns_or_is_added_never_has_the_old_logins(tmp_path, monkeypatch):
    async with running(tmp_path, BEFORE, nodes=2) as (cluster, server):
        await cluster.crash(1)
        await reload_with(tmp_path)
        await eventually(lambda: is_revoked(server, 0))
        given, configure = [], LiveAuth.configure

        def recording(live_auth, auth):
            given.append(auth.accounts["B"].users["b"].token)
            configure(live_auth, auth)

        monkeypatch.setattr(LiveAuth, "configure", recording)
        await cluster.start(1)
        await cluster.add_node()
        assert given == ["c", "c"]
        assert await is_revoked(server, 1) and await is_revoked(server, 2)
        assert await behind(cluster) == []


async def test_a_node_that_started_alone_revokes_when_it_meets_one_that_reloaded(tmp_path):
    async with running(tmp_path, BEFORE, nodes=2) as (cluster, server):
        await cluster.crash(1)
        await reload_with(tmp_path)
        await cluster.crash(0)
        await cluster.start(1, wait=False)
        assert await admitted(server, "b", 1)
        await cluster.start(0)
        await eventually(lambda: is_revoked(server, 1))


async def test_a_node_without_the_new_certificate_revokes_and_is_shown_as_behind(tmp_path):
    Authority(tmp_path)
    tls = "tls: {cert_file: server.pem, key_file: server.key}\n"
    async with running(tmp_path, BEFORE, nodes=2) as (cluster, server):
        await cluster.kill(1, "node")
        (gateway,) = cluster.actors(1, "gateway")
        working = gateway.gateway.auth.configure

        def reload_without_the_key(auth):  # nodes in one process share their files
            working(replace(auth, tls=replace(auth.tls, key_file="missing.key")))

        gateway.gateway.auth.configure = reload_without_the_key
        await reload_with(tmp_path, AFTER + tls)
        await eventually(lambda: is_revoked(server, 1))
        await cluster.start(1)
        await eventually(lambda: behind(cluster))  # once the first node is linked to it again
        shown = (await run(status, "--data", tmp_path)).output
        assert await behind(cluster) == ["n2"]
        assert shown.count("up, has not applied the last reload") == 1

        gateway.gateway.auth.configure = working
        assert (await reload_with(tmp_path, AFTER + tls)).exit_code == 0

        async def caught_up():
            return not await behind(cluster)

        await eventually(caught_up)


async def test_a_reload_names_the_changed_keys_that_it_does_not_apply(tmp_path):
    others = "nodes: {n1: {zone: east}}\nstream: {batch_idle: 1h}\nlink_secret: sesame-for-actors\n"
    async with running(tmp_path, BEFORE) as (cluster, _):
        outcome = await reload_with(tmp_path, AFTER + others)
        assert outcome.exit_code == 0 and "sesame" not in outcome.output
        assert "Not applied: link_secret, nodes.n1, stream.batch_idle." in outcome.output
        no_logins = PATIENT + UNMONITORED + "stream: {batch_idle: 1h}\n"
        refused = (await reload_with(tmp_path, no_logins)).output
        assert "would let anyone in" in refused and "Not applied: stream.batch_idle." in refused
        await cluster.crash(0)
        record = auth_record.read(tmp_path)
        assert "nothing was changed" in (await reload_with(tmp_path, BEFORE)).output
        assert auth_record.read(tmp_path) == record


async def test_on_hosts_a_file_without_a_token_keeps_the_one_in_use(tmp_path):
    async with running(tmp_path, "token: first\n" + BEFORE) as (_, server):
        identity.write_json(tmp_path / ACCESS_FILE, replace(read_access(tmp_path), token="first"))
        await reload_with(tmp_path)
        await eventually(lambda: is_revoked(server, 0))
        assert await admitted(server, "first")
        await reload_with(tmp_path, "token: second\n" + AFTER)
        await eventually(lambda: admitted(server, "second"))
        assert read_access(tmp_path).token == "second" and not await admitted(server, "first")


async def test_a_reload_that_is_interrupted_outlasts_a_restart_too(tmp_path, monkeypatch):
    send_reload = AdminClient.reload

    async def interrupted(client, node, settings, revision, dry_run):
        answer = await send_reload(client, node, settings, revision, dry_run)
        if not dry_run:
            raise click.Abort
        return answer

    monkeypatch.setattr(AdminClient, "reload", interrupted)
    async with running(tmp_path, "token: first\n" + BEFORE) as (_, server):
        auth_record.record_start(tmp_path, config_file.parse(BEFORE), None)
        assert (await reload_with(tmp_path, "token: second\n" + AFTER)).exit_code == 1
        await eventually(lambda: is_revoked(server, 0))
    assert read_access(tmp_path).token == "second"
    restarted = auth_record.for_start(tmp_path, config_file.parse(BEFORE))
    assert restarted.reloaded.accounts["B"].users["b"].token == "c"


async def test_a_reload_that_cannot_be_saved_revokes_and_says_so(tmp_path):
    async with running(tmp_path, BEFORE) as (_, server):
        (tmp_path / f"{auth_record.FILE}.new").mkdir()
        outcome = await reload_with(tmp_path)
        assert outcome.exit_code == 1 and "a restart may undo it" in outcome.output
        await eventually(lambda: is_revoked(server, 0))


class StartHistory:
    """Records starts and reloads in one data directory, each with a config of one token."""

    def __init__(self, data):
        self.data, self.revisions = data, []

    def start(self, token, file="jetray.yaml", extra=""):
        """Record a start with `token` in the config, and return the token that takes effect."""
        settings = config_file.parse(f"token: {token}\n{extra}")
        record = auth_record.record_start(self.data, settings, file and self.data / file)
        self.revisions.append(record.revision)
        return record.applied_to(settings).token

    def reload(self, token, file, extra=""):
        auth = config_file.parse(f"token: {token}\n{extra}", str(self.data / file)).auth
        revision = auth_record.next_revision(auth_record.read(self.data).revision)
        auth_record.record_reload(self.data, auth, revision, self.data / file)


@pytest.mark.parametrize("file", ["jetray.yaml", None])
def test_a_reload_outlasts_restarts_until_the_logins_in_the_file_change(tmp_path, file):
    history = StartHistory(tmp_path)
    assert history.start("old", file) == "old"
    history.reload("new", "other.yaml")
    assert history.start("old", file) == "new"
    assert history.start("old", file, "log: {level: debug}") == "new"
    assert "other.yaml" in auth_record.explain(tmp_path, auth_record.read(tmp_path))[0]
    assert history.start("newer", file) == "newer"
    assert history.start("old", file) == "old"
    first, second, third, fourth, fifth = history.revisions
    assert first < second == third < fourth < fifth


def test_an_edit_that_was_reloaded_can_be_taken_back_in_the_file(tmp_path):
    history = StartHistory(tmp_path)
    history.start("old")
    history.reload("new", "jetray.yaml")
    assert "new" not in (tmp_path / auth_record.FILE).read_text().replace(str(tmp_path), "")
    assert history.start("old") == "old"


def test_a_start_names_a_reload_whose_certificate_has_gone(tmp_path):
    Authority(tmp_path)
    history = StartHistory(tmp_path)
    history.start("old")
    history.reload("new", "other.yaml", "tls: {cert_file: server.pem, key_file: server.key}")
    (tmp_path / "server.key").unlink()
    with pytest.raises(identity.DataDirError, match=r"server.key.*other.yaml.*logins.json"):
        auth_record.check_certificates(tmp_path, auth_record.read(tmp_path))
