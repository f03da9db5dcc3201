"""Takes in the values and outputs of a group with state whose stream is being restored.

Such a stream is staged. Until it is not, the group's leader claims a name that no client can reach,
and sends no output. So the group needs no record of its own that it is incomplete: the stream is
given its account only once every record has committed, and else is deleted with the group.
"""

from dataclasses import dataclass

from jetray.backup.format.group_records import ArchivedOutput, decode_records
from jetray.consumer import limits
from jetray.consumer.context import LeaderContext
from jetray.consumer.keyed.output_sender import OutputSender
from jetray.consumer.state import commands, records
from jetray.consumer.state.records import Value
from jetray.protocol.api import errors
from jetray.protocol.api.backup_api import RESTORE_FAILED
from jetray.roaring import BitMap64
from jetray.wire.api_call import ApiCall, Fields, Permission, Retry
from jetray.wire.gateway import ApiRequest


@dataclass
class StateRestore:
    """The handler of `GROUP.RESTORE.ADD`."""

    context: LeaderContext
    sender: OutputSender

    @ApiCall("GROUP.RESTORE.ADD", Permission.INTERNAL, Retry.NEVER)
    def add_records(self, request: ApiRequest) -> Fields:
        """Log a `GroupRecords`. `names` holds how many records came before, to tell a repeat."""
        context, before = self.context, int(request.names[0])
        if not context.definition.staged:
            raise RESTORE_FAILED("the stream is not being restored")
        if before > context.state.keyed.restored_records:
            raise RESTORE_FAILED(f"group {context.spec.name!r} has lost its values")
        if before < context.state.keyed.restored_records:
            return {}
        if context.replica.refuses_messages:
            raise errors.STORAGE_EXCEEDED()
        found, offset_ns = decode_records(request.body), context.state.clock_offset_ns
        if context.record_store.value_count + len(found.values) > limits.MAX_VALUES:
            raise RESTORE_FAILED(f"a group may have {limits.MAX_VALUES} values at most")
        if found.outputs:
            self._queue(found.outputs)
        for each in found.values:
            expiry_ns = each.expiry_ns and each.expiry_ns + offset_ns
            value = Value(each.data, each.updated_ns + offset_ns, expiry_ns)
            context.records.set_value(each.key, value)
        context.propose(commands.RecordsRestored(len(found.values) + len(found.outputs)))
        return {}

    def _queue(self, outputs: list[ArchivedOutput]) -> None:
        """Queue outputs for whichever streams come to have their targets' names."""
        context, draft = self.context, self.context.records
        by_stream: dict[str, list[ArchivedOutput]] = {}
        for output in outputs:
            by_stream.setdefault(output.stream, []).append(output)
        if len(by_stream.keys() | context.state.keyed.targets.keys()) > limits.MAX_TARGETS:
            raise RESTORE_FAILED(
                f"a group may have outputs for {limits.MAX_TARGETS} streams at most"
            )
        for stream, queue in by_stream.items():
            if stream not in context.state.keyed.targets:
                self.sender.open(stream, "")
            name, seqs, before_bytes = stream.encode(), BitMap64(), draft.size_bytes
            for each in queue:
                header = records.output_header(each.subject, each.headers)
                seqs.add(draft.add_output(name, header, each.payload))
            context.propose(commands.QueueOutputs(stream, seqs, draft.size_bytes - before_bytes))
