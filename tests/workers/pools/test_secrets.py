"""A pool on a Ray that others can look at, with a cluster that wants TLS and a token."""

import ssl
import sys

from tests.e2e.cluster.test_security import PATIENT, running
from tests.gateway.auth.test_authentication import TLS
from tests.gateway.keys import Authority
from tests.support import tools

HANDLER = """
from pathlib import Path

def handle(message):
    Path(message.data.decode()).touch()
"""
# Runs the command until its handler has, and prints what Ray's dashboard would be given.
RAY = """
import signal, subprocess, sys, tempfile, time
from pathlib import Path
from jetray.actors.ray.local_ray import start_local_ray

done = Path(sys.argv[1])
with tempfile.TemporaryDirectory(dir="/tmp") as directory, start_local_ray(Path(directory)):
    import ray

    address = ray.get_runtime_context().gcs_address
    command = done.with_name("command").read_text().split("\\n")
    pool = subprocess.Popen([*command, "--ray", address], cwd=done.parent)
    while not done.exists() and pool.poll() is None:
        time.sleep(0.1)
    print(ray._private.state.jobs(), ray._private.state.actors())
    pool.send_signal(signal.SIGINT)
    pool.wait()
    ray.shutdown()
"""


async def test_workers_log_in_over_tls_and_ray_is_shown_no_secret(tmp_path):
    Authority(tmp_path)
    text, done = "token: sesame\n" + PATIENT + TLS % "timeout: 20", tmp_path / "done"
    async with running(tmp_path, text) as (_, server):
        trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        js = (await server.connect(token="sesame", tls=trust)).jetstream(timeout=30)
        await js.add_stream(name="S")
        await js.add_consumer("S", durable_name="G", metadata={"jetray.group.key": "subject"})
        await js.publish("S", bytes(done))
        (tmp_path / "handler.py").write_text(HANDLER)
        command = [sys.executable, "-m", "jetray.cli", "worker", "run", "handler:handle"]
        command += ["--stream=S", "--group=G", f"--server={server.url}", "--token=sesame"]
        (tmp_path / "command").write_text("\n".join([*command, f"--tlsca={tmp_path}/ca.pem"]))
        shown = (await tools.run(sys.executable, "-c", RAY, str(done))).stdout
    assert done.exists() and "Worker" in shown and "Entrypoint" in shown
    assert "sesame" not in shown
