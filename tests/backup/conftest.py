"""Starts the S3 server with the first backup test, so that it is ready when its own tests begin."""

import pytest

from tests.backup.storage.object_store.servers import S3Server
from tests.support import tools


@pytest.fixture(scope="package", autouse=True)
def started_s3_server(request, tmp_path_factory):
    is_wanted = any("s3_server" in item.fixturenames for item in request.session.items)
    if is_wanted and tools.SEAWEEDFS.exists():
        with S3Server(tmp_path_factory.mktemp("s3")) as server:
            yield server
    else:
        yield None
