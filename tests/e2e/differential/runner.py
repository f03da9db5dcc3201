"""Runs steps on one broker, and returns its answers without what must differ, such as times."""

from jetray.protocol.api.api_json import parse_time
from tests.e2e.differential.spellings import spelled
from tests.e2e.differential.steps import COPY, STREAM
from tests.support.waiting import eventually

TIMES = {"created", "ts", "time", "first_ts", "last_ts", "Nats-Time-Stamp"}
UNCOMPARED = {"cluster", "last_active", "active", "_nats.ver", "_nats.level"}
FILTERS = {"filter_subject", "filter_subjects"}
FULL_PULL_NS = 100 * 10**6
OVERDUE_S = 10


def comparable(value):
    """A JSON value without the fields that differ between any two servers or runs."""
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _comparable_field(key, item) for key, item in value.items() if key not in UNCOMPARED
    }


def _comparable_field(key, value):
    if key == "opt_start_time":
        return parse_time(value)
    if key == "Nats-Stream-Source":
        return value.rpartition(" ")[0]  # it ends in a digest of the origin's time of creation
    return "a time" if key in TIMES else comparable(value)


def describe(message):
    """The parts of a delivered message that both brokers must agree on."""
    # The eighth token of an ack subject is the time at which the message was stored.
    ack = message.reply.split(".")
    return {
        "subject": "the inbox" if message.subject.startswith("_INBOX.") else message.subject,
        "status": message.status,
        "headers": comparable(message.headers),
        "data": message.data.decode(),
        "ack": ".".join(ack[:7] + ack[8:]),
    }


class Runner:
    """Runs steps on one broker. Each step's verb names a method of this class.

    With `replicas`, streams get that many where a step asks for one, and are reported to have one.
    """

    def __init__(self, server, replicas=1):
        self.server = server
        self.client = None
        self.replicas = replicas
        self.held = []
        self.consumers = {}
        self.filtered = set()
        self.stream = {}
        self.pulls = 0
        self.renamed = set()  # consumers that were asked for both with a durable name and without
        self.durable = {}
        self.waiting = None  # a pull that has yet to be served: its consumer, subscriber and sid
        self.served = []  # what such pulls got
        self.republished = {}
        self.copy = None
        self.overdue = []  # what was awaited in vain

    async def __aenter__(self):
        await self.server.delete_streams()
        self.client = await self.server.raw()
        # Being equal to nats-server's is the stricter check.
        self.client.checks_schemas = False
        self.republished = {await self.client.sub(each): [] for each in ("r.>", "c.>")}
        return self

    async def __aexit__(self, *_):
        await self.stop_waiting("disconnect")
        await self.client.close()

    async def run(self, step):
        verb, *arguments = step
        try:
            return await getattr(self, verb)(*arguments)
        except TimeoutError:
            return "silence"

    async def state(self):
        await self._await(self._waiting_pull_is_idle, "a waiting pull to be served")
        stream = await self.api(f"STREAM.INFO.{STREAM}", {"deleted_details": True})
        self.stream = stream.get("state", {})
        listed = await self.api(f"CONSUMER.LIST.{STREAM}", None)
        self.consumers = {info["name"]: info for info in listed.get("consumers") or []}
        self.held = [subject for subject in self.held if subject.split(".")[3] in self.consumers]
        for sid, messages in self.republished.items():
            messages += map(describe, await self.client.received(sid))
        return {
            "stream": stream,
            "consumers": self.consumers,
            "served": self.served,
            "overdue": self.overdue,
            "republished": list(self.republished.values()),
            "copy": self.copy and await self._copy_state(),
        }

    async def _await(self, condition, what):
        try:
            if what not in self.overdue:
                await eventually(condition, OVERDUE_S)
        except AssertionError:
            self.overdue.append(what)

    async def _copy_state(self):
        state = (await self.api(f"STREAM.INFO.{COPY}", {"subjects_filter": ">"}))["state"]
        last = await self.api(f"STREAM.MSG.GET.{COPY}", {"seq": state["last_seq"] or 1})
        message = last.get("message", {})
        # Its size depends on the digest in each message's Nats-Stream-Source.
        return state | {"bytes": None, "last": [message.get(key) for key in ("subject", "data")]}

    async def api(self, subject, request, spelling=None):
        if subject == f"STREAM.CREATE.{COPY}" and not self.stream:
            return None  # nats-server would look for the origin again only after many seconds
        if subject.startswith("STREAM.") and (request or {}).get("num_replicas") == 1:
            request = request | {"num_replicas": self.replicas}
        reply = comparable(await self.client.api(subject, spelled(subject, request, spelling)))
        if subject == f"STREAM.CREATE.{COPY}" and "error" not in reply:
            self.copy = reply["config"]
        if subject.startswith("CONSUMER.CREATE.") and "error" not in reply:
            durable = "durable_name" in request["config"]
            if self.durable.setdefault(reply["name"], durable) != durable:
                self.renamed.add(reply["name"])
        for info in reply["streams"] if subject == "STREAM.LIST" else [reply]:
            if "state" in info and info["config"]["num_replicas"] == self.replicas:
                info["config"]["num_replicas"] = 1
            if "state" in info and info["config"]["name"] == COPY:
                # What it knows of its origins depends on when it last had a reply from them.
                for part in "mirror", "sources":
                    info.pop(part, None)
                del info["state"]["bytes"]
            info.pop("alternates", None)
            if "state" in info and not info["state"]["messages"]:
                # nats-server may count a deleted message in an empty stream, such as sequence 0.
                info["state"].pop("deleted", None)
                info["state"].pop("num_deleted", None)
                info["state"]["first_seq"] = max(info["state"]["first_seq"], 1)
        if subject.startswith("STREAM.UPDATE."):
            # nats-server answers before a new retention has removed anything.
            reply.pop("state", None)
        for info in reply.get("consumers") or [reply]:
            if isinstance(info, dict) and "ack_floor" in info:
                self._align(info)
        return reply

    def _align(self, consumer):
        """Normalize a consumer's info.

        Brokers may report any position in a run of messages that are gone, or filtered out.
        """
        if consumer["name"] in self.renamed:
            consumer["config"].pop("durable_name", None)  # jetray keeps a durable one durable
        if FILTERS & consumer["config"].keys():
            self.filtered.add(consumer["name"])
        for position in consumer["delivered"], consumer["ack_floor"]:
            position["stream_seq"] = self._next_stored(position["stream_seq"])
            if consumer["name"] in self.filtered:
                del position["stream_seq"]

    def _next_stored(self, sequence):
        sequence = max(sequence + 1, self.stream.get("first_seq", 0))
        while sequence in self.stream.get("deleted", []):
            sequence += 1
        return sequence

    async def publish(self, subject, body, headers):
        reply = await self.client.request(subject, body, headers=headers)
        ack = {"status": reply.status} if reply.status else reply.json()
        if self.copy and ack.get("seq") and not ack.get("duplicate"):
            await self._await(lambda: self._is_copied(ack["stream"], ack["seq"]), "a copy")
        return ack

    async def _is_copied(self, origin, seq):
        """Whether the copy has the origin's message `seq`, or the origin no longer has it.

        The next step must not remove a message that only one broker has copied.
        """
        if "error" in await self.client.api(f"STREAM.MSG.GET.{origin}", {"seq": seq}):
            return True
        info = await self.client.api(f"STREAM.INFO.{COPY}")
        if "mirror" in info:
            return origin != STREAM or info["state"]["last_seq"] >= seq
        return all(each.get("seq", 0) >= seq for each in info["sources"] if each["name"] == origin)

    async def direct(self, request, spelling=None):
        subject = f"DIRECT.GET.{STREAM}"
        body = spelled(subject, request, spelling)
        return describe(await self.client.request(f"$JS.API.{subject}", body))

    async def pull(self, consumer, request, sender="subscriber", spelling=None):
        """Send a pull request, and return what it delivers.

        A request beyond `max_ack_pending` gets an expiry, since it would otherwise get no answer.
        """
        info = self.consumers.get(consumer)
        if info is None or (self.waiting and self.waiting[0] == consumer):
            return None
        limit = info["config"].get("max_ack_pending", -1)
        full = 0 < limit < info["num_ack_pending"] + request["batch"]
        request = request | ({"expires": FULL_PULL_NS} if full else {"no_wait": True})
        self.pulls += 1
        inbox = f"_INBOX.pull.{self.pulls}"
        sid = await self.client.sub(inbox)
        await self._send_pull(consumer, request, inbox, sender, spelling)
        got = []
        while len(got) < request["batch"] and not (got and got[-1].status):
            got.append(await self.client.next_msg(sid))
        await self.client.unsub(sid)
        return self._hold(consumer, got)

    async def wait(self, consumer, subscription):
        """Leaves a pull waiting on the inbox of one connection. Another sends it, and is gone."""
        if self.waiting or consumer not in self.consumers:
            return
        self.pulls += 1
        inbox, subscriber = f"_INBOX.wait.{self.pulls}", await self.server.raw(node=-1)
        sid = await subscriber.sub(
            f"{inbox}.*" if subscription == "wildcard" else f"{inbox}.x",
            "workers" if subscription == "queue" else "",
        )
        self.waiting = consumer, subscriber, sid
        await self._send_pull(consumer, {"batch": 1}, f"{inbox}.x", "another connection")

    async def stop_waiting(self, how):
        if not self.waiting:
            return
        (consumer, subscriber, sid), self.waiting = self.waiting, None
        if how == "disconnect":
            await subscriber.close()
        else:
            await subscriber.unsub(sid)

        async def pull_has_ended():
            info = await self.client.api(f"CONSUMER.INFO.{STREAM}.{consumer}")
            return not info.get("num_waiting")

        await self._await(pull_has_ended, "a pull without interest to end")
        await subscriber.close()

    async def _waiting_pull_is_idle(self):
        """Whether the waiting pull has been answered, or has nothing that could be sent to it."""
        if not self.waiting:
            return True
        consumer, subscriber, sid = self.waiting
        info = await self.client.api(f"CONSUMER.INFO.{STREAM}.{consumer}")
        if got := await subscriber.received(sid):
            # nats-server may count what is pending before or after the publish that woke the pull.
            for each in self._hold(consumer, got):
                self.served.append(each | {"ack": each["ack"].rpartition(".")[0]})
            await self.stop_waiting("disconnect")
            return True
        full = (
            0 < info.get("config", {}).get("max_ack_pending", -1) <= info.get("num_ack_pending", 0)
        )
        return info.get("num_waiting") and (full or not info["num_pending"])

    async def _send_pull(self, consumer, request, inbox, sender, spelling=None):
        subject = f"CONSUMER.MSG.NEXT.{STREAM}.{consumer}"
        client = (
            self.client
            if sender == "subscriber"
            else await self.server.raw(node=len(self.server.ports) // 2)
        )
        await client.pub(f"$JS.API.{subject}", spelled(subject, request, spelling), reply=inbox)
        if client is not self.client:
            await client.flush()
            await client.close()

    def _hold(self, consumer, messages):
        """Keeps deliveries for later steps to answer, and returns what was seen of them."""
        if self.consumers[consumer]["config"]["ack_policy"] != "none":
            self.held += [message.reply for message in messages if message.reply]
        return [describe(message) for message in messages]

    async def ack(self, position, verb, keep):
        """Answers a delivery that is held. One that is kept may be answered again, late."""
        if not self.held:
            return None
        subject = self.held[position % len(self.held)]
        consumer, deliveries = subject.split(".")[3:5]
        if verb == "-NAK" and 0 < self.consumers[consumer]["config"]["max_deliver"] <= int(
            deliveries
        ):
            return None  # jetray gives the message up at once, and nats-server at the next pull
        if not keep and verb != "+WPI":
            self.held.remove(subject)
        reply = await self.client.request(subject, verb)
        return {"status": reply.status, "data": reply.data.decode()}
