"""Every message that a stream has ever shown, taken down as its replicas apply their logs."""

from collections import defaultdict

from jetray.raft.entry import EntryKind
from jetray.store.format.run import decode_run
from jetray.wire.batch import StoredBatch
from tests.sim.fakes.world import Violation


class Transcript:
    """With it, the promises are checked for messages that have since been removed, too."""

    def __init__(self, cluster, stream):
        self.on_shown = []  # called with the payloads that one entry has made visible
        self.on_voided = []  # called with the number of runs that a new leader has cut off
        self._stream = stream
        self._shown = defaultdict(dict)  # epoch: {sequence: (subject, header, payload)}
        self._unshown = {}  # machine: runs
        cluster.invariants.after_apply.append(self._applied)

    def message(self, epoch, seq):
        return self._shown[epoch][seq]

    def has(self, epoch, seq, subject, payload):
        return self._shown[epoch].get(seq, ())[::2] == (subject, payload)

    def messages(self, epoch):
        shown = sorted(self._shown[epoch].items())
        columns = [[message[column] for _, message in shown] for column in range(3)]
        return StoredBatch([seq for seq, _ in shown], [], *columns)

    def _applied(self, machine, replica, entry):
        if replica.address.mailbox != self._stream.group:
            return
        runs = self._unshown.setdefault(machine, [])
        if entry.kind == EntryKind.NOOP and runs:
            for listener in self.on_voided:
                listener(len(runs))
            runs.clear()
        elif entry.kind == EntryKind.MESSAGES and (run := decode_run(entry.data)).subjects:
            runs.append(run)
            if machine.contents.last_seq >= runs[0].first_seq:
                self._show(replica, runs)
                runs.clear()

    def _show(self, replica, runs):
        shown = self._shown[replica.epoch]
        for run in runs:
            messages = zip(run.subjects, run.headers, run.payloads, strict=True)
            for seq, message in enumerate(messages, run.first_seq):
                if shown.setdefault(seq, message) != message:
                    raise Violation(f"{replica.address} shows another message at sequence {seq}")
        for listener in self.on_shown:
            listener([payload for run in runs for payload in run.payloads])
