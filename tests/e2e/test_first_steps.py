"""What any user does first, on both brokers."""

import asyncio

from tests.support.waiting import eventually


async def test_subscriber_on_another_node_gets_a_message(clustered_server):
    publisher, subscriber = await clustered_server.raw(0), await clustered_server.raw(2)
    await subscriber.sub("greet.*")

    async def answer():
        request = await subscriber.next_msg()
        await subscriber.pub(request.reply, request.data.upper(), headers=request.headers)

    async def request():
        reply = await publisher.request("greet.joe", "hello", headers={"Mood": "good"})
        return None if reply.status == "503" else reply

    _, reply = await asyncio.gather(answer(), eventually(request))
    assert (reply.data, reply.headers) == (b"HELLO", {"Mood": "good"})


async def test_stored_message_is_pulled_and_acked(server):
    client = await server.raw()
    await client.api("STREAM.CREATE.S", {"name": "S", "subjects": ["s.>"]})
    assert (await client.request("s.a", "one")).json() == {"stream": "S", "seq": 1}
    config = {"durable_name": "C", "ack_policy": "explicit"}
    await client.api("CONSUMER.CREATE.S.C", {"stream_name": "S", "config": config})

    message = await client.request("$JS.API.CONSUMER.MSG.NEXT.S.C")
    await client.request(message.reply, "+ACK")

    assert (message.subject, message.data) == ("s.a", b"one")
    assert (await client.api("CONSUMER.INFO.S.C"))["ack_floor"]["stream_seq"] == 1
