"""Keeps tests, and the programs that they start, from clouds and their metadata services."""

import os

import pytest

# A command that is given a bucket fails before its first request: S3's endpoint is not encrypted,
# Google's key is malformed, and Azure has no account.
_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "no-id",
    "AWS_SECRET_ACCESS_KEY": "no-key",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "GOOGLE_SERVICE_ACCOUNT_KEY": "no-key",
}


@pytest.fixture(scope="session", autouse=True)
def _no_cloud():
    """Replaces the developer's cloud settings. With none, obstore asks a metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "GOOGLE_", "AZURE_")):
                patch.delenv(name)
        for name, value in _ENVIRONMENT.items():
            patch.setenv(name, value)
        yield
