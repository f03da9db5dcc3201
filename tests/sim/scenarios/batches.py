"""Atomic batches of several entries, through leader changes at each boundary between them."""

from functools import partial

from jetray.raft.entry import EntryKind
from jetray.store.format.run import decode_head
from jetray.stream.state.entries import decode_write_meta
from tests.sim.checks import convergence
from tests.sim.fakes.world import Violation
from tests.sim.scenarios.streams import Streams
from tests.sim.workload.stream_clients import BatchWriter, Reader, Writer

BOUNDARIES = 4  # the longest batch has one more message, and may have an entry for each
_RECLAIM_S = 5
_NONSTOP_EVERY_S = 0.002


class Batches(Streams):
    def begin(self):
        self._batch_of = {}  # payload: the payloads of its batch
        self._cut_after = None
        self._open_entries = {}  # by node: how many entries of an unfinished batch end its log
        super().begin()
        self.transcript.on_shown.append(self._check_whole)
        self.transcript.on_voided.append(
            lambda n: self.world.reach(f"batch voided after entry {n}")
        )
        self.cluster.invariants.after_turn.append(self._watch_leader)

    def entry_bytes(self):
        return self.random.choice([1, 1, 1, 300])

    def pick_config(self):
        return {"allow_atomic": True} | self.random.choice([{}, {"max_msgs": 30}])

    def start_clients(self):
        self.forgets_ids = False
        for gateway in self.gateways[:2]:
            self.clients.append(self._batch_writer(gateway, self.pause_s))
            self.clients.append(Reader(gateway, self.stream, 0.3))
        self.clients.append(Writer(self.gateways[0], self.stream, 3 * self.pause_s))

    def extra_faults(self):
        return super().extra_faults() | {self.cut_a_batch: 8}

    def cut_a_batch(self):
        self._cut_after = self.random.randint(1, BOUNDARIES)

    def drain(self):
        """Under batches that never stop, checkpoints go on and old files are removed."""
        if self.world.chance(0.7) or not self.world.has_time():
            return
        cluster, group = self.cluster, self.stream.group
        self.configs.append({"allow_atomic": True, "max_msgs": 10})
        self.meta.configure(group, self.spec())
        convergence.require_convergence(cluster, self.assignments)
        start = cluster.leader(group).replica(group).status().last_index
        files = {
            node: {name for name in node.hosted[group].volume.files if name.endswith(".log")}
            for node in cluster.replicas(group)
        }

        def obstacle():
            for node, replica in cluster.replicas(group).items():
                if replica.store is None or replica.store.base_index < start + 20:
                    return f"{node.id} still has its log{convergence.describe(cluster, group)}"
                if kept := files[node] & set(node.hosted[group].volume.files):
                    return f"{node.id} keeps {sorted(kept)}"

        writer = self._batch_writer(self.gateways[0], 1)
        writer.stopped = True
        nonstop = True

        def send():
            """By the clock, since batches that wait for acks fall into step and leave pauses."""
            if nonstop:
                writer.act(plain=True)
                self.world.after(_NONSTOP_EVERY_S, send)

        send()
        self.world.require("nonstop batches leave the disk free", obstacle, _RECLAIM_S)
        nonstop = False
        self.world.reach("disk reclaimed under batches")

    def check(self):
        super().check()
        history, since_s = self.stream.history, self.epoch_began_s()
        by_seq = {write.seq: write for write in history.writes.values() if write.sent_s >= since_s}
        for read in history.reads:
            write = by_seq.get(read.last_seq)
            batch = write and self._batch_of.get(write.payload)
            if batch and write.payload != batch[-1] and read.sent_s >= since_s:
                raise Violation(f"{read} saw part of a batch")

    def _batch_writer(self, gateway, pause_s):
        return BatchWriter(gateway, self.stream, pause_s, BOUNDARIES + 1, self._batch_of)

    def _check_whole(self, payloads):
        at = 0
        while at < len(payloads):
            batch = self._batch_of.get(payloads[at], payloads[at : at + 1])
            if payloads[at : at + len(batch)] != batch:
                raise Violation(f"part of a batch is visible: {[each[:8] for each in payloads]}")
            at += len(batch)

    def _watch_leader(self, node, replica):
        """Stop a leader dead as it sends the chosen entry, so that its peers get no later one."""
        store = replica.store
        if not (self._cut_after and self.nemesis.active and replica.driver.context.is_leader):
            return
        seen, count = self._open_entries.get(node, (0, 0))
        if seen == store.last_index or store.last_index <= replica.driver.context.applied_index:
            return
        (entry,) = store.entries(store.last_index, store.last_index + 1, 1)
        note = entry.kind == EntryKind.MESSAGES and decode_head(entry.data).metadata
        count = (
            count * (seen == entry.index - 1) + 1 if note and decode_write_meta(note).more else 0
        )
        self._open_entries[node] = entry.index, count
        if count == self._cut_after:
            self._cut_after = None
            actor = node.actor_of(self.stream.group)
            actor.paused_until_s = self.world.now_s + 2.5
            self.world.log(f"{node.id} stops after entry {count} of a batch")
            if self.world.chance(0.7):
                self.world.after(
                    0.03, self.nemesis.if_active, partial(self.nemesis.kill_or_isolate, actor)
                )
