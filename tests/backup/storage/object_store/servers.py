"""A real S3 server on loopback, and an HTTP proxy before it that a test can make misbehave."""

import http.client
import json
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from obstore.store import S3Store

from loadtest.brokers import START_TIMEOUT_S, free_ports
from tests.support import tools

# The user `reader` may not write.
SECRETS = {"writer": "secret-of-the-writer", "reader": "secret-of-the-reader"}
_ACTIONS = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
BUCKET = "backups"


def environment(port):
    """The variables that lead obstore to a port on loopback, and never to a metadata service."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": "writer",
        "AWS_SECRET_ACCESS_KEY": SECRETS["writer"],
    }


class S3Server:
    """SeaweedFS, with one bucket. Call `wait` before using it.

    It holds up writes for its first 15 s. Version 4.09 does not, but lets several conditional
    writes of one object succeed.
    """

    def __init__(self, directory):
        tools.require_program("curl")
        self._directory, self._program = directory, tools.seaweedfs()
        *self._ports, self.port = free_ports(8)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        identities = [
            {
                "name": name,
                "credentials": [{"accessKey": name, "secretKey": secret}],
                "actions": _ACTIONS[name],
            }
            for name, secret in SECRETS.items()
        ]
        (self._directory / "s3.json").write_text(json.dumps({"identities": identities}))
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = zip([*names, "s3.port.grpc", "s3.port"], [*self._ports, self.port], strict=True)
        options = (
            "-dir=. -ip=127.0.0.1 -master.telemetry=false -master.peers=none -volume.max=100"
            " -volume.minFreeSpace=0 -filer.localSocket=filer.sock -s3 -s3.config=s3.json"
            " -s3.localSocket=s3.sock -s3.port.iceberg=0"
        )
        with (self._directory / "log").open("a") as file:
            self._process = subprocess.Popen(
                [self._program, "server", *options.split(), *(f"-{n}={p}" for n, p in ports)],
                cwd=self._directory,
                env={"HOME": str(self._directory)},
                stdout=file,
                stderr=file,
            )

    def wait(self):
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while not self._has_bucket():
            if self._process.poll() is not None or time.monotonic() > deadline_s:
                log = self._directory / "log"
                raise AssertionError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        store = self.store()
        store.put("first", b"1")
        store.copy("first", "second")
        store.delete(["first", "second"])

    def kill(self):
        self._process.kill()
        self._process.wait()
        for port in self._ports:  # no option moves these
            for socket in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                socket.unlink()

    def store(self, prefix=None):
        """A client that does not go through jetray, or through the proxy."""
        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=f"http://127.0.0.1:{self.port}",
            access_key_id="writer",
            secret_access_key=SECRETS["writer"],
            client_options={"allow_http": True},
        )

    def unfinished_uploads(self):
        """The XML that lists the bucket's multipart uploads."""
        listing = self._signed("GET", "?uploads=").stdout
        assert "ListMultipartUploadsResult" in listing
        return listing

    def _has_bucket(self):
        self._signed("PUT", "")
        return "ListBucketResult" in self._signed("GET", "?max-keys=1").stdout

    def _signed(self, method, query):
        """Make a request that obstore has no call for."""
        login = "--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"writer:{SECRETS['writer']}"
        url = f"http://127.0.0.1:{self.port}/{BUCKET}{query}"
        command = ["curl", "--silent", "--noproxy", "*", "--request", method, *login, url]
        return subprocess.run(command, capture_output=True, text=True, check=False)


class Request(BaseHTTPRequestHandler):
    """One request to the proxy. A test's `intercept` ends it by one of these methods."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @property
    def is_write(self):
        """Whether it changes anything but a lock."""
        return self.command not in ("GET", "HEAD") and b"write.lock" not in self._text()

    def forward(self, answer=True):
        """Pass it to the server. Without `answer`, it takes effect but the connection breaks."""
        server = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        try:
            server.request(self.command, self.path, self.body, dict(self.headers))
            response = server.getresponse()
            body = response.read()
        finally:
            server.close()
        if answer:
            self.answer(response.status, body, response.getheaders())
        else:
            self.drop()

    def answer(self, status, body=b"", headers=()):
        headers = {name.title(): value for name, value in headers}
        headers.pop("Transfer-Encoding", None)
        headers.setdefault("Content-Length", len(body))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def drop(self):
        self.close_connection = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def _text(self):
        return self.path.encode() + (self.body if self.path.endswith("?delete") else b"")

    def _intercept(self):
        size_bytes = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size_bytes)
        if len(self.body) == size_bytes:
            self.server.intercept(self)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _intercept


@contextmanager
def proxy_to(port):
    """Yield a proxy, whose `intercept` is called with each `Request` in a thread of its own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as proxy:
        proxy.upstream_port, proxy.intercept = port, Request.forward
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
