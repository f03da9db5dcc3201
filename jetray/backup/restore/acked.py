"""Finds the messages in a WorkQueue's backup that a group with state has already finished.

Such a group is read after the messages are pinned, so the backup has what it acks meanwhile.
Nothing would ever remove them from the restored stream, so a restore leaves them out.
"""

from jetray.backup.format.archive import ArchiveHead
from jetray.backup.storage.directory import select
from jetray.protocol.api.backup_api import RestoredConsumerState
from jetray.protocol.api.consumer_api import ConsumerConfig
from jetray.protocol.subjects import matches
from jetray.roaring import BitMap64
from jetray.wire.batch import StoredBatch
from jetray.wire.bitmaps import between


class AckedMessages:
    """Knows what each group with state finished between the two moments of its backup."""

    def __init__(
        self, head: ArchiveHead, consumers: list[tuple[ConsumerConfig, RestoredConsumerState]]
    ) -> None:
        keyed = head.keyed_states
        self._groups = [
            (acked, config, resume)
            for config, resume in consumers
            if config.name in keyed and (acked := keyed[config.name].acked)
        ]
        self._acked = BitMap64([seq for acked, _, _ in self._groups for seq in acked.seqs])
        self._unfinished = BitMap64()
        for _, _, resume in self._groups:
            self._unfinished.update([*resume.pending, *resume.exhausted])

    def left_out_of(self, batch: StoredBatch) -> StoredBatch:
        """Return the batch without the messages that are finished."""
        seqs = BitMap64(batch.seqs) - self._unfinished
        found = seqs & self._acked
        for acked, config, resume in self._groups:
            if passed := between(seqs, acked.after_seq, resume.cursor):
                filters = config.filters or [b">"]
                for seq, subject in zip(batch.seqs, batch.subjects, strict=True):
                    if seq in passed and any(matches(each, subject) for each in filters):
                        found.add(seq)
        return select(batch, [seq not in found for seq in batch.seqs]) if found else batch
