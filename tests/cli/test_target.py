"""What commands and worker pools say when they cannot connect."""

import asyncio

import pytest
from click.testing import CliRunner

from jetray.actors.admin_client import ClusterAccess
from jetray.actors.data_dir.bootstrap import ClusterIdentity
from jetray.cli.main import main
from jetray.cli.target import Target
from jetray.config import config_file
from jetray.config.schema import Config
from jetray.workers import Login, Settings, WorkerError, group_client
from tests.cluster import Cluster
from tests.gateway.keys import Authority


async def test_an_untrusted_certificate_is_named_as_the_cause(tmp_path):
    (other := tmp_path / "other").mkdir()
    Authority(tmp_path)
    Authority(other)
    text = "tls: {cert_file: server.pem, key_file: server.key}"
    async with Cluster(
        tmp_path / "data", 1, config_file.parse(text, str(tmp_path / "c"))
    ) as cluster:
        [url], wrong = cluster.urls, str(other / "ca.pem")
        arguments = ["status", "--server", url, "--tlsca", wrong]
        outcome = await asyncio.to_thread(CliRunner().invoke, main, arguments)
        assert outcome.exit_code == 1 and "certificate verify failed" in outcome.output

        settings = Settings(stream="S", group="G", servers=[url], login=Login(tlsca=wrong))
        with pytest.raises(WorkerError, match="certificate verify failed"):
            async with group_client.connect(settings, "pool"):
                pass


async def test_a_login_that_every_node_refuses_is_an_error_and_not_tried_for_ever(tmp_path):
    async with Cluster(tmp_path, 3, "token: sesame") as cluster:
        arguments = ["status", "--server", cluster.urls[0], "--token", "wrong"]
        async with asyncio.timeout(30):
            outcome = await asyncio.to_thread(CliRunner().invoke, main, arguments)
    assert outcome.exit_code == 1 and "Authorization Violation" in outcome.output


@pytest.mark.parametrize("password", ["open/sesame", "sesame,open", "1#sesame", "[sesame]"])
def test_an_error_repeats_no_part_of_a_password_in_a_url(password):
    url = f"nats://127.0.0.1:{password}@127.0.0.1:1"
    outcome = CliRunner().invoke(main, ["status", "--server", url], catch_exceptions=False)
    assert "URL is malformed" in outcome.output and "sesame" not in outcome.output


def test_nothing_that_holds_a_secret_shows_it_in_its_repr():
    cluster = ClusterIdentity(1, "id", "sesame", token="sesame", certificate="sesame")
    access = ClusterAccess(1, cluster.credentials(Config()), [], [], "sesame")
    target = Target(["nats://u:sesame@h"], "sesame", 1, access)
    assert "sesame" not in repr([cluster, access, target])
