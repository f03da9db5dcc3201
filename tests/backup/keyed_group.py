"""A group with state, G on the stream IN, as a stock client drives it."""

import asyncio
import json
from base64 import b64decode, b64encode

from tests.support.waiting import eventually

METADATA = {"jetray.group.key": "tokens:2", "jetray.group.state": "true"}


class KeyedGroup:
    """Its outputs go to the stream OUT, unless a commit names another subject."""

    def __init__(self, nc, stream="IN"):
        self.nc, self.js, self.stream = nc, nc.jetstream(timeout=30), stream

    @classmethod
    async def create(cls, server, retention="limits", metadata=None, **group):
        self, replicas = cls(await server.connect()), len(server.urls)
        await self.js.add_stream(name="OUT", subjects=["out.>"], num_replicas=replicas)
        await self.js.add_stream(
            name="IN", subjects=["in.*"], num_replicas=replicas, retention=retention
        )
        metadata = METADATA | (metadata or {})
        await self.js.add_consumer("IN", durable_name="G", metadata=metadata, **group)
        return self

    async def request(self, subject, **body):
        reply = await self.nc.request(subject, json.dumps(body).encode() if body else b"", 30)
        return json.loads(reply.data)

    async def call(self, action, **body):
        return await self.request(f"$JETRAY.GROUP.{action}.{self.stream}.G", **body)

    async def fetch(self, count=1):
        member = await self.js.pull_subscribe_bind("G", self.stream)
        try:
            return await member.fetch(count, timeout=30)
        finally:
            await member.unsubscribe()

    async def commit(self, message, value, subject=None, headers=None, **options):
        options["state"] = b64encode(value).decode()
        if subject:
            options["outputs"] = [
                {"subject": subject, "data": options["state"], "headers": headers}
            ]
        reply = await self.nc.request(message.reply, b"+COMMIT " + json.dumps(options).encode(), 30)
        return json.loads(reply.data)

    async def add_to_total(self, message, subject=None):
        """Commit the key's total with the message's amount, and return that."""
        before = b64decode((message.headers or {}).get("Jetray-State", ""))
        total = b"%d" % (int(before or 0) + int(message.data))
        assert await self.commit(message, total, subject) == {"outcome": "committed"}
        return total

    async def put(self, values, subject=None, **options):
        """Give each key its value, through a message of its own."""
        await asyncio.gather(*[await self.js.publish_async(f"in.{key}", b"0") for key in values])
        left = len(values)
        while left:
            messages = await self.fetch(min(left, 500))
            left -= len(messages)
            replies = await asyncio.gather(
                *(self.commit(m, values[m.subject[3:]], subject, **options) for m in messages)
            )
            assert all(each == {"outcome": "committed"} for each in replies)

    async def values(self):
        """Each key's entry in a listing."""
        found, page = {}, {"cursor": ""}
        while True:
            page = await self.call("STATE.LIST", cursor=page["cursor"], limit=10_000)
            found |= {each.pop("key"): each for each in page["values"]}
            if not page["cursor"]:
                return found

    async def totals(self):
        return {key: b64decode(each["value"]) for key, each in (await self.values()).items()}

    async def limit_target(self, max_bytes):
        """With 1, OUT refuses every output, and with -1 it takes them again."""
        config = (await self.js.stream_info("OUT")).config
        await self.js.update_stream(config.evolve(max_bytes=max_bytes, discard="new"))

    async def stored(self, count, stream="OUT"):
        """Wait until a stream has so many messages, and return them."""

        async def has_them():
            return (await self.js.stream_info(stream)).state.messages == count

        await eventually(has_them)
        state = (await self.js.stream_info(stream)).state
        seqs = range(state.first_seq, state.first_seq + count)
        return [await self.js.get_msg(stream, seq) for seq in seqs]

    async def delete_by_force(self, stream="IN"):
        reply = await self.request(f"$JS.API.STREAM.DELETE.{stream}", jetray_force=True)
        assert reply["success"]
