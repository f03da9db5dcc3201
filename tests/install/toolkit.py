"""The Python toolkit as users get it: the examples and the guides' files, outside the checkout."""

import shutil
import subprocess
from contextlib import chdir

from loadtest.brokers import ROOT, TOOLS
from tests.backup.storage.object_store import servers
from tests.e2e.test_docs import blocks, page_text, shell_lines
from tests.install.checks import InstalledCluster
from tests.install.environments import run

GUIDES = "client", "testing", "ray-data", "locust"
_UNNAMED = {"ray-data": "orders.py", "locust": "locustfile.py"}
# A default Ray would look for a cloud's metadata service.
_ON_A_PRIVATE_RAY = """
import pathlib, runpy, tempfile
from jetray.actors.ray.local_ray import start_local_ray
with tempfile.TemporaryDirectory(dir="/tmp") as home, start_local_ray(pathlib.Path(home), True):
    runpy.run_path("orders.py")
"""


def check_missing_extras(home):
    """Without an extra, what needs it gives the command that installs it."""
    uses = {
        ("jetray", "export", "S", "s.csv", "--server", "127.0.0.1:1"): "data",
        (
            "python",
            "-c",
            "import jetray.data as d; d.read_stream('S', servers='127.0.0.1:1')",
        ): "data",
        ("python", "-c", "import jetray.locust"): "locust",
        ("jetray", "backup", "verify", "s3://bucket/backup"): "object-store",
    }
    for (program, *arguments), extra in uses.items():
        command, env = [home / "venv/bin" / program, *arguments], servers.environment(port=1)
        done = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True)
        said = done.stderr.rstrip()
        assert done.returncode and said.endswith(f"pip install 'jetray[{extra}]'"), said


def check_tests_and_types(home):
    """The example's and the guide's pytest suites pass, and so does `mypy --strict` on all."""
    project = home / "project"
    shutil.copytree(ROOT / "examples", project, ignore=shutil.ignore_patterns("__pycache__"))
    for guide in GUIDES:
        for number, block in enumerate(blocks(page_text(f"guides/{guide}"), "python")):
            if block.startswith("# "):
                name = block.splitlines()[0].removeprefix("# ")
            else:
                name = f"{number}_" * bool(number) + _UNNAMED[guide]
            (project / name).write_text(block)
    summary = run("../venv/bin/pytest", "-q", "-p", "no:locust", cwd=project).splitlines()[-1]
    assert " passed" in summary and "skipped" not in summary, summary
    run("../venv/bin/mypy", "--strict", *project.glob("*.py"), cwd=project)


def check_guides(home):
    """Each guide's program or commands run against an installed `jetray up`."""
    project, path = home / "project", f"{home / 'venv/bin'}:{TOOLS}:/usr/bin:/bin"

    def shell(script, **env):
        env |= {"PATH": path, "HOME": str(home), "NATS_URL": cluster.urls[0]}
        return run("sh", "-ec", f"exec 2>&1\n{script}", cwd=project, **env)

    def commands(page, wanted=lambda line: not line.startswith("pip ")):
        return "\n".join(filter(wanted, shell_lines(page_text(page))))

    with chdir(home), InstalledCluster(home) as cluster:
        assert shell("python bank.py; python clicks.py") == "[5, 10, 15]\n1000\n1000\n"

        [parcels] = blocks(page_text("guides/export"), "csv")
        (project / "parcels.csv").write_text(parcels)
        assert '"city":"Zürich"' in shell(commands("guides/export"))

        (project / "on_ray.py").write_text(_ON_A_PRIVATE_RAY)
        printed = shell(commands("guides/ray-data") + "\npython on_ray.py").splitlines()
        assert {"10", """b'{"id":1,"cents":100}'""", "2"} <= set(printed), printed

        script = commands("guides/locust").replace("nats://127.0.0.1:4222", cluster.urls[0])
        assert "stream info" in shell(script.replace("-t 30s", "-t 3s"))

        (home / "s3").mkdir()
        with servers.S3Server(home / "s3") as s3:
            s3.wait()
            script = commands("operations/backup", lambda line: "s3://" in line)
            script = script.replace("s3://acme/", f"s3://{servers.BUCKET}/")
            assert "restored FROM_S3: 10 messages" in shell(script, **servers.environment(s3.port))
