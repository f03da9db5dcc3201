"""Stores a replayed dead letter as a new message, at a consumer's request.

The message passes the same admission as a publish, so its id makes a repeated request safe.
"""

from functools import partial

from msgspec import msgpack

from jetray.protocol import publish_headers
from jetray.protocol.api.errors import ApiError
from jetray.protocol.api.group_api import REPLAY_FAILED
from jetray.protocol.api.stream_api import StreamConfig
from jetray.protocol.subjects import is_valid_literal, matches
from jetray.protocol.transforms import Transform
from jetray.replica.machine import ReplicaContext
from jetray.stream.jobs import Job, RetryLater
from jetray.stream.state.contents import MessageSet
from jetray.stream.write.admission import Admission
from jetray.stream.write.incoming import Write
from jetray.stream.write.writer import StreamWriter
from jetray.wire.api_bodies import RepublishRequest
from jetray.wire.envelope import Address
from jetray.wire.gateway import ApiRequest, ApiResponse


def handle_republish(
    replica: ReplicaContext,
    contents: MessageSet,
    admission: Admission,
    writer: StreamWriter,
    gateway: Address,
    request: ApiRequest,
) -> Job:
    """Store a dead letter as a new message. Its subject has been transformed once already."""
    message = msgpack.decode(request.body, type=RepublishRequest)
    header, body = publish_headers.without_status(message.headers), b"{}"
    while True:
        write = Write(
            [message.subject],
            [header],
            [message.payload],
            {0: publish_headers.parse_nats_headers(header)},
        )
        try:
            _check_subject(contents.config, message.subject)
            admission.check_message(header, message.payload)
            admission.check_kept(message.subject, header, message.payload)
            admission.admit(write)
        except RetryLater as later:
            yield from later.job
            continue
        except ApiError as error:
            body = error.response("system_response")
        break
    yield from writer.propose_draft(None)
    lost = partial(
        replica.send_to_gateway, gateway, ApiResponse(request.id, None)
    )  # its id makes a repeat safe
    replica.read_index(
        partial(replica.send_to_gateway, gateway, ApiResponse(request.id, body)), lost
    )


def _check_subject(config: StreamConfig, subject: bytes) -> None:
    """Refuse a subject that no publish could have stored, since only publishes were permitted."""
    filters = [each.encode() for each in config.subjects]
    if filters and (rule := config.subject_transform) and rule.dest:
        filters.append(Transform(rule.src, rule.dest).result_filter)
    if not is_valid_literal(subject) or not any(matches(each, subject) for each in filters):
        raise REPLAY_FAILED(f"the stream does not listen to {subject.decode(errors='replace')}")
