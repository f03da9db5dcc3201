"""Builds deploy/Dockerfile with Buildah, which needs no engine, and unpacks the result.

No registry is used. Debian's minimal system with Debian's Python stands in for the base image. The
build fetches packages, so it comes before the network is isolated.
"""

import json
import os
import re
import resource
import shutil
import ssl
from dataclasses import dataclass
from pathlib import Path

from loadtest.brokers import ROOT
from tests.containers.files import DOCKERFILE, TOOLS, run, shell_blocks, tool

PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
CA_FILE = "/usr/local/share/builder-ca.crt"
# A machine with systemd, on which the manual's commands have installed jetray.
MACHINE = """
FROM {base}
RUN apt-get update && apt-get install --yes --no-install-recommends dbus sudo systemd
WORKDIR /src
COPY . ./
RUN {install}
"""


@dataclass
class Image:
    root: Path
    config: dict  # as `docker inspect` shows it

    @classmethod
    def load(cls, directory):
        return cls(directory / "root", json.loads((directory / "config.json").read_text()))

    @property
    def env(self):
        return dict(entry.split("=", 1) for entry in self.config["Env"])


class _Builder:
    def __init__(self, storage):
        self._storage = storage
        helpers = TOOLS / "netavark/usr/lib/podman"
        (storage / "containers.conf").write_text(f'[engine]\nhelper_binaries_dir = ["{helpers}"]')
        self._env = os.environ | {"CONTAINERS_CONF_OVERRIDE": str(storage / "containers.conf")}

    def buildah(self, command, *arguments):
        storage = [f"--root={self._storage}/root", f"--runroot={self._storage}/run"]
        if command in ("build", "commit", "from"):
            policy = f"--signature-policy={TOOLS}/conda/etc/containers/policy.json"
            arguments = (policy, *arguments)
        arguments = (*storage, "--storage-driver=vfs", command, *arguments)
        return run(tool("buildah"), *arguments, env=self._env).strip()

    def make_base(self, name):
        """Makes the stand-in for the base image. It trusts the same CAs as this machine."""
        container = self.buildah("from", "scratch")
        root = Path(self.buildah("mount", container))
        run("cp", "--archive", f"{TOOLS}/debian/.", root)
        (root / "usr/local/bin/python").symlink_to("/usr/bin/python3")
        shutil.copy(ssl.get_default_verify_paths().cafile, f"{root}{CA_FILE}")
        (root / "etc/pip.conf").write_text(f"[global]\ncert = {CA_FILE}\n")
        (root / "etc/hostname").unlink(missing_ok=True)
        env = [f"PATH={PATH}", "LANG=C.UTF-8", f"SSL_CERT_FILE={CA_FILE}"]
        self.buildah("config", *(f"--env={entry}" for entry in env), container)
        self.buildah("commit", "--rm", "--format=docker", container, name)

    def build(self, name, file, context, directory, *options):
        options = ["--isolation=chroot", "--format=docker", "--pull=never", *options]
        for limit in "nofile", "nproc":  # Buildah's defaults may be above this process's limits
            most = resource.getrlimit(getattr(resource, f"RLIMIT_{limit.upper()}"))[1]
            options.append(f"--ulimit={limit}={most}:{most}")
        self.buildah("build", *options, f"--file={file}", f"--tag={name}", context)
        config = json.loads(self.buildah("inspect", "--type=image", name))["Docker"]["config"]
        directory.mkdir()
        Path(self.buildah("mount", self.buildah("from", "--pull=never", name))).rename(
            directory / "root"
        )
        (directory / "root").chmod(0o755)
        (directory / "config.json").write_text(json.dumps(config))


def build_images(directory, compiled):
    """Unpacks the image into `directory`/jetray, and a machine with systemd into /machine."""
    [base] = set(re.findall(r"^FROM (\S+)", DOCKERFILE.read_text(), re.M))
    storage = directory / "storage"
    storage.mkdir(parents=True)
    install = " && ".join(shell_blocks("systemd", "First start")[0].splitlines())
    (storage / "Dockerfile").write_text(MACHINE.format(base=base, install=install))
    builder = _Builder(storage)
    try:
        builder.make_base(base)
        arguments = [] if compiled else ["--build-arg=JETRAY_COMPILED=0"]
        builder.build("jetray", DOCKERFILE, ROOT, directory / "jetray", *arguments)
        builder.build("machine", storage / "Dockerfile", ROOT, directory / "machine")
    finally:
        shutil.rmtree(storage)
