"""Plays steps on one broker, and returns what it saw without what must differ, such as times."""

from tests.e2e.differential.steps import STREAM

TIMES = {"created", "ts", "time", "first_ts", "last_ts", "Nats-Time-Stamp"}
UNCOMPARED = {"cluster", "last_active", "_nats.ver", "_nats.level"}
FILTERS = {"filter_subject", "filter_subjects"}
FULL_PULL_NS = 100 * 10**6


def steady(value):
    if isinstance(value, list):
        return [steady(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: "a time" if key in TIMES else steady(item)
        for key, item in value.items()
        if key not in UNCOMPARED
    }


def seen(message):
    # The eighth token of an ack subject is the time at which the message was stored.
    ack = message.reply.split(".")
    return {
        "subject": "the inbox" if message.subject.startswith("_INBOX.") else message.subject,
        "status": message.status,
        "headers": steady(message.headers),
        "data": message.data.decode(),
        "ack": ".".join(ack[:7] + ack[8:]),
    }


class Player:
    """With `replicas`, streams get that many where a step asks for one, and seem to have one."""

    def __init__(self, client, replicas=1):
        self.client = client
        # Being equal to nats-server's is the stricter check.
        self.client.checks_schemas = False
        self.replicas = replicas
        self.held = []
        self.consumers = {}
        self.filtered = set()
        self.stream = {}
        self.pulls = 0

    async def play(self, step):
        verb, *arguments = step
        try:
            return await getattr(self, verb)(*arguments)
        except TimeoutError:
            return "silence"

    async def state(self):
        stream = await self.api(f"STREAM.INFO.{STREAM}", {"deleted_details": True})
        self.stream = stream.get("state", {})
        listed = await self.api(f"CONSUMER.LIST.{STREAM}", None)
        self.consumers = {info["name"]: info for info in listed.get("consumers") or []}
        self.held = [subject for subject in self.held if subject.split(".")[3] in self.consumers]
        return {"stream": stream, "consumers": self.consumers}

    async def api(self, subject, request):
        if subject.startswith("STREAM.") and (request or {}).get("num_replicas") == 1:
            request = request | {"num_replicas": self.replicas}
        reply = steady(await self.client.api(subject, request))
        for info in reply["streams"] if subject == "STREAM.LIST" else [reply]:
            if "state" in info and info["config"]["num_replicas"] == self.replicas:
                info["config"]["num_replicas"] = 1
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
        """Brokers may stand anywhere in a run of messages that are gone, or filtered out."""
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
        return {"status": reply.status} if reply.status else reply.json()

    async def direct(self, request):
        return seen(await self.client.request(f"$JS.API.DIRECT.GET.{STREAM}", request))

    async def pull(self, consumer, request):
        """Never asks beyond `max_ack_pending` without an expiry, since that is met by silence."""
        info = self.consumers.get(consumer)
        if info is None:
            return None
        limit = info["config"].get("max_ack_pending", -1)
        full = 0 < limit < info["num_ack_pending"] + request["batch"]
        request = request | ({"expires": FULL_PULL_NS} if full else {"no_wait": True})
        self.pulls += 1
        inbox = f"_INBOX.pull.{self.pulls}"
        sid = await self.client.sub(inbox)
        subject = f"$JS.API.CONSUMER.MSG.NEXT.{STREAM}.{consumer}"
        await self.client.pub(subject, request, reply=inbox)
        got = []
        while len(got) < request["batch"] and not (got and got[-1].status):
            got.append(await self.client.next_msg(sid))
        await self.client.unsub(sid)
        if info["config"]["ack_policy"] != "none":
            self.held += [message.reply for message in got if message.reply]
        return [seen(message) for message in got]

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
