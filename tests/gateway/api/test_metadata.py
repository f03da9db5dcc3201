"""Metadata keys that begin with `jetray.` are jetray's, and an unknown one is refused."""

import pytest

from jetray.backup.format.archive import ArchivedConsumer, ArchivedConsumerState, SequencePair
from tests.backup.samples import archive
from tests.gateway.api.test_streams import code, create


async def put_consumer(client, name, metadata, **config):
    config |= {"durable_name": name, "ack_policy": "explicit", "metadata": metadata}
    return await client.api(f"CONSUMER.CREATE.S.{name}", {"stream_name": "S", "config": config})


@pytest.mark.parametrize("key", ["jetray.unknown", "JetRay.Group.Key"])
async def test_an_unknown_key_is_refused_by_name_in_any_letter_case(jetray_server, key):
    client, metadata = await jetray_server.raw(), {key: "subject"}
    refusals = [await create(client, "S", metadata=metadata)]
    assert code(await create(client, "S", metadata={"jetrays": "x", "a.jetray.b": "x"})) is None
    refusals.append(await client.api("STREAM.UPDATE.S", {"name": "S", "metadata": metadata}))
    refusals.append(await put_consumer(client, "C", metadata))
    assert list(map(code, refusals)) == [10052, 10052, 10012]
    assert all(f"metadata key '{key}'" in each["error"]["description"] for each in refusals)


async def test_what_has_such_a_key_already_is_restored_declared_again_and_updated(jetray_server):
    client, metadata = await jetray_server.raw(), {"JETRAY.owner": "ann"}
    config = {"name": "S", "metadata": metadata}
    saved = {"durable_name": "C", "name": "C", "ack_policy": "explicit", "metadata": metadata}
    backup = archive(
        [], {"C": ArchivedConsumer(saved, ArchivedConsumerState(SequencePair(), SequencePair()))}
    )
    to = (await client.api("STREAM.RESTORE.S", {"config": config}))["deliver_subject"]
    await client.request(to, backup)
    assert code((await client.request(to)).json()) is None

    assert code(await client.api("STREAM.CREATE.S", config)) is None
    updated = await client.api("STREAM.UPDATE.S", config | {"max_msgs": 5})
    assert updated["config"]["metadata"]["JETRAY.owner"] == "ann"
    updated = await put_consumer(client, "C", metadata, description="changed")
    assert updated["config"]["metadata"]["JETRAY.owner"] == "ann"
    another = config | {"metadata": metadata | {"jetray.other": ""}}
    assert code(await client.api("STREAM.UPDATE.S", another)) == 10052
