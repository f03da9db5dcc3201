"""Checks each commit for a group with state, and binds its outputs to their streams.

Only a gateway knows the client's permissions and mappings, and which stream stores a subject. So it
rewrites every `+COMMIT` for such a group as a `BoundCommit`, and no client can send one itself.
Streams are found in the catalog, so a commit needs none of its targets to have a leader.
"""

import re
from typing import Final

from msgspec import UNSET, DecodeError, msgpack

from jetray.gateway.cluster.output_routes import OutputRoutes
from jetray.gateway.routing.sinks import Origin
from jetray.protocol import headers
from jetray.protocol.api import commit_api
from jetray.protocol.api.commit_api import COMMIT, Commit, Output
from jetray.protocol.publish_headers import MAX_HEADER_BYTES
from jetray.protocol.subjects import is_valid_literal
from jetray.wire.gateway import BoundCommit, BoundOutputs, LeaderClaim

_HEADER_NAME: Final = re.compile(r"[!-9;-~]+")
_SHOWN_CHARACTERS: Final = 200  # of a subject or a name, in a reason
_encode: Final = msgpack.Encoder().encode


class _Refused(Exception):
    """The commit can never take effect."""


class _NotYet(Exception):
    """The commit cannot be judged just now."""


class CommitBinder:
    """Rewrites the commits for one group."""

    def __init__(self, claim: LeaderClaim, routes: OutputRoutes) -> None:
        self._account, self._stream = claim.account, claim.stream
        self._routes = routes
        self._share = -2, 0  # a revision of the catalog, and `_max_bytes` as of then

    def bind(self, client: Origin | None, payload: bytes) -> bytes:
        """Return the payload that the group's leader gets for a `+COMMIT`."""
        bound = BoundCommit(0, commit_api.DEFAULT_DELAY_NS, False, None, 0, [])
        try:
            if client is None:
                raise _Refused("only a client's own connection can commit")
            commit = _parse(payload)
            bound.count, bound.delay_ns = commit.count, commit.delay
            _check(commit)
            if client.has_storage_limit:
                bound.max_bytes = self._max_bytes()
            if commit.outputs:
                bound.targets = self._bind_outputs(client, commit.outputs)
            if commit.state is not UNSET:
                bound.changes_value, bound.value, bound.ttl_ns = True, commit.state, commit.ttl
        except _Refused as refusal:
            bound.refusal = str(refusal)
        except _NotYet as obstacle:
            bound.obstacle = str(obstacle)
        return COMMIT + _encode(bound)

    def _max_bytes(self) -> int:
        """Return the group's share of its stream's `max_bytes`, which the account has reserved."""
        catalog = self._routes.catalog
        if self._share[0] != catalog.revision:
            stream = catalog.stream(self._account, self._stream)
            if stream is None:
                raise _NotYet("the group's stream is too new to be known")
            groups, max_bytes = catalog.groups_with_state(stream), stream.spec.config.max_bytes
            share = max(max_bytes // max(len(groups), 1), 1) if max_bytes > 0 else 0
            self._share = catalog.revision, share
        return self._share[1]

    def _bind_outputs(self, client: Origin, outputs: list[Output]) -> list[BoundOutputs]:
        targets: dict[str, BoundOutputs] = {}
        routes = self._routes.of_account(self._account)
        for output in outputs:
            subject = _subject_of(client, output)
            if subject is None:
                continue  # a mapping drops it, as it would a publish
            stream = routes.stream_of(subject)
            if stream is None and self._routes.has_leader_for(self._account, subject):
                raise _NotYet(f"the stream for {_shown(output.subject)} is too new to be known")
            if stream is None:
                raise _Refused(f"no stream stores the subject {_shown(output.subject)}")
            name, block = stream.config.name, _header_block(output.headers)
            if 0 <= stream.config.max_msg_size < len(block) + len(output.data):
                raise _Refused(f"an output is larger than the max_msg_size of stream {name}")
            target = targets.get(name)
            if target is None:
                if problem := routes.problem(self._stream, stream):
                    raise _Refused(problem)
                target = targets[name] = BoundOutputs(name, stream.raft_group, [], [], [])
            target.subjects.append(subject)
            target.headers.append(block)
            target.payloads.append(output.data)
        return list(targets.values())


def _parse(payload: bytes) -> Commit:
    try:
        return commit_api.decode_options(payload[len(COMMIT) :].strip() or b"{}")
    except (DecodeError, UnicodeError, RecursionError) as error:
        raise _Refused(f"the commit is not valid: {str(error)[:_SHOWN_CHARACTERS]}") from None


def _check(commit: Commit) -> None:
    value = commit.state
    if isinstance(value, bytes) and len(value) > commit_api.VALUE_BYTES:
        raise _Refused(f"the value has {len(value)} bytes, over {commit_api.VALUE_BYTES}")
    if commit.ttl and not isinstance(value, bytes):
        raise _Refused("a ttl needs a new value")
    if len(commit.outputs) > commit_api.MAX_OUTPUTS:
        raise _Refused(f"a commit may have {commit_api.MAX_OUTPUTS} outputs at most")


def _subject_of(client: Origin, output: Output) -> bytes | None:
    """Return the subject that an output is stored under, if the client may publish it."""
    subject = output.subject.encode()
    if len(subject) > commit_api.SUBJECT_BYTES or not is_valid_literal(subject):
        raise _Refused(f"{_shown(output.subject)} is not a subject that can be published to")
    if not client.may_publish(subject):
        raise _Refused(f"the user may not publish to {_shown(output.subject)}")
    mapped = client.mapped(subject)
    if mapped is not None and len(mapped) > commit_api.SUBJECT_BYTES:
        raise _Refused(f"a mapping makes the subject {_shown(output.subject)} too long")
    return mapped


def _header_block(fields: dict[str, str] | None) -> bytes:
    if not fields:
        return b""
    for name, value in fields.items():
        if not _HEADER_NAME.fullmatch(name):
            raise _Refused(f"{_shown(name)} is not the name of a header")
        if name.lower().startswith("nats-"):
            raise _Refused(f"an output may have no Nats-* header, and one has {_shown(name)}")
        if "\r" in value or "\n" in value:
            raise _Refused(f"the header {_shown(name)} has a line break")
    block = headers.build([(name.encode(), value.encode()) for name, value in fields.items()])
    if len(block) > MAX_HEADER_BYTES:
        raise _Refused(f"an output's headers have over {MAX_HEADER_BYTES} bytes")
    return block


def _shown(text: str) -> str:
    return repr(text[:_SHOWN_CHARACTERS])
