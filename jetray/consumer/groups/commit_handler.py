"""How a group with state takes commits, and fences every other kind of ack.

A delivery's ack subject ends in a *fence*: the Raft group, its epoch, and a count that each reset
raises. With the consumer sequence, that names one lease for all time. Only the present lease can
finish its message, so no message is finished without its effect, and none takes effect twice.
"""

from typing import Final

from jetray.consumer import limits
from jetray.consumer.acks import ack_format
from jetray.consumer.acks.ack_format import DeliveryId
from jetray.consumer.context import LeaderContext
from jetray.consumer.groups.ack_handler import GroupAckHandler
from jetray.consumer.keyed.output_sender import OutputSender
from jetray.consumer.keyed.values import Values
from jetray.consumer.state import commands, records
from jetray.consumer.state.group_state import CONSUMER_SEQ, KEY
from jetray.consumer.state.keyed_state import delivery_number
from jetray.consumer.state.records import Value
from jetray.protocol.api.commit_api import COMMIT, COMMITTED, encode_reply
from jetray.roaring import BitMap64
from jetray.wire.envelope import Address
from jetray.wire.gateway import Acks, BoundCommit, decode_bound_commit

_NO_LEASE: Final = -1  # as a consumer sequence
_REFUSED: Final = "commit refused: "  # begins the error of its message

_LEASE_ENDED: Final = encode_reply("refused", "the lease has ended")
_NOT_A_DELIVERY: Final = encode_reply("refused", "the subject is not that of a delivery")
_OTHER_GROUP: Final = encode_reply("unknown", "the group has been recreated or recovered since")
_TOO_OLD: Final = encode_reply("unknown", "the lease has ended, too long ago to tell how")
_NOT_LEADER: Final = encode_reply("retry", "the group's leader has changed")
_OUT_OF_ORDER: Final = encode_reply("retry", "an earlier message of the lease is unfinished")
_BACKUP_STARTING: Final = encode_reply("retry", "a backup of the stream is starting")


class CommitHandler(GroupAckHandler):
    """Handles the acks of a group with state. Commits that come together share their commands."""

    takes_late_acks = False

    def __init__(self, context: LeaderContext) -> None:
        super().__init__(context)
        self.values = Values(context)
        self.sender = OutputSender(context)
        self.held_after_seq: int | None = None  # commits of later messages wait for a backup's cut
        self._keyed = context.state.keyed
        self._damage_retry_s = 0.0
        # What the commits in hand have done, until `_propose_commits`.
        self._finished: set[int] = set()
        self._consumer_seqs: list[int] = []
        self._output_seqs: dict[str, list[int]] = {}
        self._output_bytes: dict[str, int] = {}

    @property
    def fence(self) -> bytes:
        """The last token of the ack subjects of new deliveries."""
        return b"%b%d" % (self._fence_prefix(), self._context.state.start_count)

    def defer_damaged(self, key: bytes) -> None:
        """Set a key aside for a while, since its value is being repaired."""
        self.queues.deferred_keys.append(key)
        self._damage_retry_s = self._context.now_s + limits.RETRY_S
        self._context.replica.schedule_tick(self._damage_retry_s)

    def _may_resume_deferred(self) -> bool:
        if self._context.now_s < self._damage_retry_s:
            self._context.replica.schedule_tick(self._damage_retry_s)
            return False
        return super()._may_resume_deferred()

    def _fence_prefix(self) -> bytes:
        replica = self._context.replica
        return b"%b-%d-" % (replica.address.mailbox.encode(), replica.epoch)

    def _acknowledge_plain(self, queued: dict[Address, Acks]) -> bool:
        return False

    def _delivery_of(self, subject: bytes) -> DeliveryId | None:
        """Parse an ack subject. One with another fence, or with none, holds no lease."""
        delivery, fence = ack_format.parse_fenced_subject(subject)
        if delivery is None:
            delivery = ack_format.parse_subject(subject)
        if delivery is not None and fence != self.fence:
            delivery.consumer_seq = _NO_LEASE
        return delivery

    def _handle_one_by_one(self, gateway: Address, acks: Acks) -> None:
        """Handle commits and other acks in the order in which they came."""
        others, fence = Acks([], [], []), self.fence
        confirmations = self._context.outbox.confirmations
        for at, payload in enumerate(acks.payloads):
            if not payload.startswith(COMMIT):
                others.subjects.append(acks.subjects[at])
                others.replies.append(acks.replies[at])
                others.payloads.append(payload)
                continue
            if others.subjects:
                self._propose_commits()
                super()._handle_one_by_one(gateway, others)
                others = Acks([], [], [])
            answer = self._on_commit(acks.subjects[at], payload, fence)
            if acks.replies[at]:
                confirmations.add_answer(gateway, acks.replies[at], answer)
        self._propose_commits()
        if others.subjects:
            super()._handle_one_by_one(gateway, others)

    def _on_commit(self, subject: bytes, payload: bytes, own_fence: bytes) -> bytes:
        """Act on one commit, and return its reply."""
        delivery, fence = ack_format.parse_fenced_subject(subject)
        if delivery is None:
            return _NOT_A_DELIVERY
        seq, group = delivery.seq, self._group
        is_held = fence == own_fence and group.is_held_by(seq, delivery.consumer_seq)
        if not is_held or seq in self._finished:
            self._propose_commits()
            return self._outcome_of_ended(delivery.consumer_seq, fence)
        commit = decode_bound_commit(payload[len(COMMIT) :])
        pending = self.queues.pending_with(seq)
        seqs = [each for each in pending[: pending.index(seq) + 1] if each not in self._finished]
        if 0 < commit.count < len(seqs):
            return _OUT_OF_ORDER
        key = group.leases[seq][KEY]
        if refusal := commit.refusal or self._refusal(commit, key, len(seqs)):
            self._fail(seqs, commit.delay_ns, refusal)
            return encode_reply("refused", refusal)
        if obstacle := commit.obstacle or self._obstacle(commit, key):
            return encode_reply("retry", obstacle)
        if self.held_after_seq is not None and max(seqs) > self.held_after_seq:
            return _BACKUP_STARTING
        if self._context.config.sample_freq:
            self._sample(delivery)
        self._accept(commit, key, seqs)
        return COMMITTED

    def _outcome_of_ended(self, consumer_seq: int, fence: bytes) -> bytes:
        """Return the reply to a commit whose lease is not a live one."""
        state, starts = self._context.state, fence.removeprefix(self._fence_prefix())
        if starts == fence or not starts.isdigit() or len(starts) > ack_format.COUNT_DIGITS:
            return _OTHER_GROUP
        if (int(starts), consumer_seq) > (state.start_count, state.consumer_seq):
            return _NOT_LEADER  # only a later leader can have made that delivery
        number = delivery_number(int(starts), consumer_seq)
        if number in self._keyed.committed:
            return COMMITTED
        return _TOO_OLD if number <= self._keyed.forgotten_upto else _LEASE_ENDED

    def _refusal(self, commit: BoundCommit, key: bytes, count: int) -> str:
        """Return why a commit can never take effect, or nothing."""
        if count != commit.count:
            return f"its count is {commit.count}, and the lease has {count} up to this message"
        if commit.changes_value and not key:
            return "the message has no key, so it can have no state"
        store = self._context.record_store
        is_full = store.value_count >= limits.MAX_VALUES
        if is_full and commit.value is not None and not store.seq_of(key):
            return f"the group has {limits.MAX_VALUES} values, which is the most that it may have"
        if len(commit.targets) > limits.MAX_TARGETS:
            return f"a commit may have outputs for {limits.MAX_TARGETS} streams at most"
        return ""

    def _obstacle(self, commit: BoundCommit, key: bytes) -> str:
        """Return why a commit cannot take effect just now, or nothing."""
        context, draft = self._context, self._context.records
        if draft.size_bytes >= limits.DRAFT_RECORD_BYTES or draft.count >= limits.DRAFT_RECORDS:
            return "the group is busy with earlier commits"
        if commit.value is not None or commit.targets:
            if context.replica.disk_full:
                return "a node of the group has a full disk"
            # Other streams shrink as their messages are finished, which may be what ends this.
            if context.definition.retention == "limits" and context.replica.refuses_messages:
                return "a node of the group is at its storage limit"
        if commit.max_bytes and self._passes_quota(commit, key):
            return (
                f"the group has its {commit.max_bytes} bytes of the account's storage: its"
                " stream's max_bytes, shared by that stream's groups with state"
            )
        if commit.targets and context.clock_ns < self._keyed.closed_until_ns:
            return "the group is being deleted"
        for each in commit.targets:
            if self.is_full(each.stream):
                problem = self.sender.status(each.stream).problem or "it is slow to take them"
                return f"the outbox for stream {each.stream} is full: {problem}"
        targets = self._keyed.targets
        if len(targets) + len(commit.targets) > limits.MAX_TARGETS:
            needed = {*self._output_seqs, *[each.stream for each in commit.targets]}
            needed.update([stream for stream, target in targets.items() if target.seqs])
            if len(needed) > limits.MAX_TARGETS:
                return f"a group may have outputs waiting for {limits.MAX_TARGETS} streams at most"
        return ""

    def _passes_quota(self, commit: BoundCommit, key: bytes) -> bool:
        """Whether the group has all the bytes that it may have, and the commit would add more."""
        context, store = self._context, self._context.record_store
        proposed_bytes = sum([draft.size_bytes for draft in context.uncommitted_records()])
        if store.size_bytes + proposed_bytes < commit.max_bytes:
            return False
        if commit.targets and (self._output_seqs or self._keyed.output_count):
            return True
        return commit.value is not None and len(commit.value) > store.size_of(key)

    def is_full(self, stream: str) -> bool:
        """Whether a target's queue has reached its bound."""
        target = self._keyed.targets.get(stream)
        if target is None:
            return False
        size_bytes = target.size_bytes + len(target.seqs) * limits.OUTPUT_OVERHEAD_BYTES
        return size_bytes + self._output_bytes.get(stream, 0) >= self._context.limits.outbox_bytes

    def _accept(self, commit: BoundCommit, key: bytes, seqs: list[int]) -> None:
        """Add a commit's value and outputs to the next entry, and note its messages as finished."""
        context = self._context
        for seq in seqs:
            self._finished.add(seq)
            self._consumer_seqs.append(self._group.leases[seq][CONSUMER_SEQ])
        if commit.value is not None:
            now_ns = context.clock_ns
            expiry_ns = now_ns + commit.ttl_ns if commit.ttl_ns else 0
            self.values.set(key, Value(commit.value, now_ns, expiry_ns))
        elif commit.changes_value:
            self.values.set(key, None)
        for each in commit.targets:
            if each.stream not in self._output_seqs:
                self._output_seqs[each.stream], self._output_bytes[each.stream] = [], 0
        for each in commit.targets:
            stream, name, draft = each.stream, each.stream.encode(), context.records
            output_seqs, before_bytes = self._output_seqs[stream], draft.size_bytes
            if not output_seqs:
                self._bind(stream, each.stream_group)
            for at, subject in enumerate(each.subjects):
                header = records.output_header(subject, each.headers[at])
                output_seqs.append(draft.add_output(name, header, each.payloads[at]))
            self._output_bytes[stream] += draft.size_bytes - before_bytes

    def _bind(self, stream: str, stream_group: str) -> None:
        """Open a target for a stream. With no outputs waiting, a new stream simply takes over."""
        targets = self._keyed.targets
        target = targets.get(stream)
        if target is None and len(targets) >= limits.MAX_TARGETS:
            idle = [name for name in targets if not targets[name].seqs]
            self.sender.close(next(name for name in idle if name not in self._output_seqs))
        if target is None or (target.stream_group != stream_group and not target.seqs):
            self.sender.open(stream, stream_group)

    def _fail(self, seqs: list[int], delay_ns: int, reason: str) -> None:
        """End the lease of a refused commit as a failed delivery.

        Any of several messages may be at fault. So their first refusal is not counted, which lets
        the client commit them one at a time.
        """
        self._propose_commits()
        errors = self._context.state.errors
        is_first = not errors.get(seqs[0], b"").startswith(_REFUSED.encode())
        self._record_error(seqs[0], ack_format.error_text(_REFUSED + reason))
        spared = len(seqs) > 1 and is_first and seqs[0] in errors
        self._end_lease(seqs[0], 0 if spared else delay_ns, spared)

    def _propose_commits(self) -> None:
        """Propose the commands of the commits in hand. Their records are in the same entry."""
        if not self._finished:
            return
        context = self._context
        for stream, seqs in self._output_seqs.items():
            size_bytes = self._output_bytes[stream]
            context.propose(commands.QueueOutputs(stream, BitMap64(seqs), size_bytes))
        base = delivery_number(context.state.start_count, 0)
        context.propose(commands.Committed(BitMap64([base + n for n in self._consumer_seqs])))
        finished = BitMap64(self._finished)
        self._finished, self._consumer_seqs = set(), []
        self._output_seqs, self._output_bytes = {}, {}
        self._acknowledge(finished)
