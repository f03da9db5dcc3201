"""A NATS client's connection, which speaks the wire protocol to a gateway."""

from itertools import count

from tests.sim.fakes.socket import READ_BYTES, Socket
from tests.sim.fakes.world import Violation

_CONNECT = b'CONNECT {"verbose":false,"headers":true,"no_responders":true}\r\n'


def header_block(fields):
    lines = [f"{name}: {value}\r\n" for name, value in fields.items()]
    return f"NATS/1.0\r\n{''.join(lines)}\r\n".encode()


class Connection:
    """Each handler gets a message's subject, reply subject, header block and payload."""

    def __init__(self, gateway, read_bytes=READ_BYTES):
        self.gateway = gateway
        self.socket = Socket(gateway, self._on_data, gateway.cut_share, read_bytes)
        gateway.accept(self.socket)
        self._prefix = b"_INBOX.%s%d" % (gateway.node.id.encode(), gateway.connection_count)
        self._ids = count(1)
        self._handlers = {}  # by subscription id
        self._subscriptions = {}  # subject: id
        self._inboxes = {}  # subject: handler
        self._unparsed = b""
        self.socket.send(_CONNECT)
        self.subscribe(self._on_reply, self._prefix + b".*")

    def publish(self, subject, payload, header=b"", reply=b""):
        subjects, size = b"%b %b" % (subject, reply) if reply else subject, len(payload)
        if header:
            sizes = len(header), len(header) + size
            self.socket.send(b"HPUB %b %d %d\r\n%b%b\r\n" % (subjects, *sizes, header, payload))
        else:
            self.socket.send(b"PUB %b %d\r\n%b\r\n" % (subjects, size, payload))

    def request(self, subject, payload, handler, header=b""):
        self.publish(subject, payload, header, self.inbox(handler))

    def inbox(self, handler):
        """Return a new reply subject for one answer, under the wildcard that all of them share."""
        subject = b"%b.%d" % (self._prefix, next(self._ids))
        self._inboxes[subject] = handler
        return subject

    def subscribe(self, handler, subject=None):
        """Subscribe to a subject, by default a new inbox. Returns the subject."""
        id_ = b"%d" % next(self._ids)
        subject = subject or b"%b_%b" % (self._prefix, id_)
        self._handlers[id_], self._subscriptions[subject] = handler, id_
        self.socket.send(b"SUB %b %b\r\n" % (subject, id_))
        return subject

    def unsubscribe(self, subject):
        """What the gateway has sent by the time it learns of this is still handled."""
        self.socket.send(b"UNSUB %b\r\n" % self._subscriptions.pop(subject))

    def _on_reply(self, subject, reply, header, payload):
        if subject not in self._inboxes:
            raise Violation(f"{subject} gets a second answer, or one to no request: {payload}")
        self._inboxes.pop(subject)(subject, reply, header, payload)

    def _on_data(self, data):
        data, at = self._unparsed + data, 0
        while (end := data.find(b"\r\n", at)) >= 0:
            verb, *fields = data[at:end].split()
            if verb in (b"MSG", b"HMSG"):
                start = end + 2
                end = start + int(fields.pop())
                if len(data) < end + 2:
                    break
                if data[end : end + 2] != b"\r\n":
                    raise Violation(f"a message is not of the size that it gives: {data[at:end]}")
                body = start + (int(fields.pop()) if verb == b"HMSG" else 0)
                subject, id_, reply = (*fields, b"")[:3]
                self._handlers[id_](subject, reply, data[start:body], data[body:end])
            elif verb == b"PING":
                self.socket.send(b"PONG\r\n")
            elif verb != b"INFO":
                raise Violation(f"a gateway sends {data[at:end]}")
            at = end + 2
        self._unparsed = data[at:]
