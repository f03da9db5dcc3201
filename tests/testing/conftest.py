import nats
import pytest


@pytest.fixture
async def client(jetray_broker):
    async with await nats.connect(jetray_broker.url) as connection:
        yield connection


@pytest.fixture
async def js(client):
    return client.jetstream(timeout=30)
