"""A group with state on a real node, made and worked on as a user would."""

import asyncio
import json
from base64 import b64decode, b64encode

from click.testing import CliRunner

from jetray.cli.main import main
from tests.gateway.api.test_streams import create
from tests.support.waiting import eventually


class Rig:
    """The group G of the stream IN, keyed by the header K. OUT stores `out.>`."""

    def __init__(self, server, client, options):
        self.server, self.client, self.options = server, client, options

    @classmethod
    async def create(cls, server, *options, token=None):
        login = {"auth_token": token} if token else {}
        rig = cls(server, await server.raw(**login), [f"--token={token}"] if token else [])
        await create(rig.client, "IN", subjects=["in"], num_replicas=len(server.urls))
        await create(rig.client, "OUT", subjects=["out.>"])
        await rig.cli("create", "--key=header:K", *options)
        return rig

    async def invoke(self, command, *arguments, answer=None, group="G"):
        words = ["group", command, "IN", group, *map(str, arguments), *self.options]
        words.append(f"--server={self.server.url}")
        invoke = CliRunner().invoke
        return await asyncio.to_thread(invoke, main, words, answer, catch_exceptions=False)

    async def cli(self, command, *arguments, exit_code=0, **options):
        outcome = await self.invoke(command, *arguments, **options)
        assert outcome.exit_code == exit_code, outcome.output
        return outcome.output

    async def deliver(self, key, data=b"", group="G"):
        """Publish a message with a key, which is bytes, and return its delivery."""
        block = b"NATS/1.0\r\nK: %b\r\n\r\n" % key
        sizes = len(block), len(block) + len(data)
        await self.client.send(b"HPUB in %d %d\r\n%b%b\r\n" % (*sizes, block, data))
        return await self.client.request(f"$JS.API.CONSUMER.MSG.NEXT.IN.{group}")

    async def commit(self, delivery, value=b"", outputs=(), **options):
        options["state"] = b64encode(value).decode()
        options["outputs"] = [{"subject": "out.a", "data": b64encode(x).decode()} for x in outputs]
        body = b"+COMMIT " + json.dumps(options).encode()
        return (await self.client.request(delivery.reply, body)).json()

    async def set(self, key, value=b"", outputs=(), **options):
        reply = await self.commit(await self.deliver(key), value, outputs, **options)
        assert reply == {"outcome": "committed"}

    async def stored(self):
        """Return the payloads in OUT."""
        state = (await self.client.api("STREAM.INFO.OUT"))["state"]
        seqs = range(state["first_seq"], state["last_seq"] + 1) if state["messages"] else ()
        gets = [await self.client.request("$JS.API.STREAM.MSG.GET.OUT", {"seq": n}) for n in seqs]
        return [b64decode(each.json()["message"]["data"]) for each in gets]

    async def until_stored(self, payloads):
        async def is_so():
            return await self.stored() == payloads

        await eventually(is_so)

    async def until_shown(self, text, command="outputs", **options):
        """Run a command until it prints a text, and return all that it printed."""

        async def shown():
            output = await self.cli(command, **options)
            return text in output and output

        return await eventually(shown, poll_s=0.05)

    async def hold_up(self, *payloads):
        """Commit outputs that OUT refuses, since it is full."""
        full = {"name": "OUT", "subjects": ["out.>"], "max_msgs": 1, "discard": "new"}
        assert "error" not in await self.client.api("STREAM.UPDATE.OUT", full)
        await self.client.request("out.a", b"filler")
        await self.set(b"a", outputs=payloads)
        return await self.until_shown("the stream refuses the next one")

    async def recreate_target(self):
        """Block the outputs that wait."""
        await self.client.api("STREAM.DELETE.OUT")
        await create(self.client, "OUT", subjects=["out.>"])
        return await self.until_shown("blocked")
