"""What commands and worker pools say when they cannot connect."""

import asyncio

import pytest
from click.testing import CliRunner

from jetray import config
from jetray.cli.main import main
from jetray.workers import Login, Settings, WorkerError, group
from tests.cluster import Cluster
from tests.gateway.keys import Authority


async def test_an_untrusted_certificate_is_named_as_the_cause(tmp_path):
    (other := tmp_path / "other").mkdir()
    Authority(tmp_path)
    Authority(other)
    text = "tls: {cert_file: server.pem, key_file: server.key}"
    async with Cluster(tmp_path / "data", 1, config.parse(text, str(tmp_path / "c"))) as cluster:
        [url], wrong = cluster.urls, str(other / "ca.pem")
        arguments = ["status", "--server", url, "--tlsca", wrong]
        outcome = await asyncio.to_thread(CliRunner().invoke, main, arguments)
        assert outcome.exit_code == 1 and "certificate verify failed" in outcome.output

        settings = Settings(stream="S", group="G", servers=[url], login=Login(tlsca=wrong))
        with pytest.raises(WorkerError, match="certificate verify failed"):
            async with group.connect(settings, "pool"):
                pass
