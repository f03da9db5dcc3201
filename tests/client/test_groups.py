"""Groups are created and inspected on jetray, and refused on nats-server."""

import pytest

from jetray.client import Refused
from tests.client.rig import events
from tests.support.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="package")
on_jetray = pytest.mark.parametrize("broker", ["jetray"], indirect=True)


@pytest.mark.parametrize("broker", ["nats_server"], indirect=True)
async def test_nats_server_is_refused_and_gets_no_plain_consumer(rig):
    stream = await rig.create()
    with pytest.raises(Refused, match="message groups need jetray"):
        await stream.create_group("g", key="tokens:2")
    with pytest.raises(Refused, match="message groups need jetray"):
        await stream.group("g").info()
    assert (await rig.state()).consumer_count == 0


@on_jetray
async def test_a_group_has_its_settings_and_can_be_created_again(rig):
    stream = await rig.create()
    settings = {"key": "tokens:2", "filters": ["s.*.a"], "dead_letter": "dead", "ack_wait_s": 2.5}
    for _ in range(2):
        await stream.create_group("g", **settings, max_leases=7, on_dead="hold")
    config = (await rig.js.consumer_info("S", "g")).config
    assert (config.ack_wait, config.max_ack_pending, config.max_deliver) == (2.5, 7, 5)
    assert (config.filter_subjects, config.metadata["jetray.group.on_dead"]) == (["s.*.a"], "hold")
    with pytest.raises(Refused, match="exists on stream S, with other settings"):
        await stream.create_group("g", key="subject")


@on_jetray
async def test_info_and_keys_show_a_parked_key_among_more_than_a_page(rig):
    stream = await rig.create()
    group = await stream.create_group("g", key="tokens:2")
    await stream.ingest(event for n in range(1200) for event in events("a", order=n))
    [message] = await (await rig.js.pull_subscribe_bind("g", "S")).fetch(1, timeout=30)
    await message.term()

    async def counts():
        info = await group.info()
        return (info.parked_keys, info.ready_keys) == (1, 1199)

    await eventually(counts)
    keys = [key async for key in group.list_keys()]
    assert (keys[0].key, keys[0].state, len({key.key for key in keys})) == ("0", "parked", 1200)


@on_jetray
async def test_a_value_is_read_by_its_plain_key(rig):
    stream = await rig.create(storage="file")
    group = await stream.create_group("g", key="tokens:2", state=True)
    await stream.append(events("a", order="é%20"))
    [message] = await (await rig.js.pull_subscribe_bind("g", "S")).fetch(1, timeout=30)
    await rig.client.request(message.reply, b'+COMMIT {"state": "MTI="}')
    assert (await group.state("é%20"), await group.state(b"other")) == (b"12", None)


@on_jetray
async def test_mistakes_are_named(rig):
    stream = await rig.create()
    with pytest.raises(Refused, match="must be 'subject', 'header:NAME'"):
        await stream.create_group("g", key="token:2")
    with pytest.raises(TypeError, match="list of subjects"):
        await stream.create_group("g", key="subject", filters="s.a")
    with pytest.raises(Refused, match="consumer not found"):
        await stream.group("g").info()
    await rig.js.add_consumer("S", durable_name="plain")
    with pytest.raises(Refused, match="not a message group"):
        await stream.group("plain").info()
    with pytest.raises(Refused, match="the group has no state"):
        await (await stream.create_group("g", key="subject")).state("s.a")
