"""A stream with `max_age`, on clocks that jump, start wrong and are corrected."""

from functools import partial

from msgspec.structs import replace

from jetray.stream.limits import CLOCK_STEP_NS
from tests.sim.checks import convergence
from tests.sim.fakes.process import START_NS
from tests.sim.fakes.world import Violation
from tests.sim.nemesis import Nemesis
from tests.sim.scenarios.streams import Streams
from tests.sim.workload.stream_clients import Remover

_MAX_AGE_S = 6
_HOLD_S = 3
_STEP_S = CLOCK_STEP_NS / 1e9
_SLACK_S = 2.5  # how far off a time may be that was compared over a degraded network


class Clocks(Streams):
    """Nothing expires early, and messages bear the true time.

    The faults stay within what the design must survive:

    - A fixed minority of clocks, or one of two, may be wrong for any time, from the start too.
    - Any running process, and above all the leader, may see its clock jump for less than the hold.
    - After the faults, the stream may be moved to one node whose clock is ahead.
    - In some runs the true time itself is corrected on all clocks. Until that has been followed,
      nothing is promised.

    A group that starts with no majority of clocks that agree may stamp messages too late.
    """

    faults_s = (4, 8)
    memory_share = 0
    moving_share = 0

    def begin(self):
        cluster = self.cluster
        cluster.limits = replace(cluster.limits, clock_hold_s=_HOLD_S, clock_ahead_s=_SLACK_S)
        count = 1 if self.replicas == 2 else (self.replicas - 1) // 2
        self.unreliable = self.random.sample(cluster.storage, count)
        self.pause_s = max(self.pause_s, 0.2)
        self.correction_s = 0.0
        self.trusted_from_s = 0.0  # the promises hold for what is sent from then on
        self._gone = {}  # by node: how many messages had expired at the last check
        self._jumped_s = {}  # by actor: the first jump since it last saw its clock right
        self.uncertain = False  # a group has started with no majority of clocks that agree
        self.corrects = self.world.chance(0.4)
        for node in self.unreliable:
            node.clock_error_s = self._pick_error_s() * self.world.chance(0.5)
        super().begin()
        cluster.invariants.after_turn.append(self._check_expired)
        cluster.invariants.after_apply.append(self._check_stamp)

    def start_clients(self):
        super().start_clients()
        for client in self.clients:
            client.stopped = isinstance(client, Remover)  # only time removes messages

    def entry_bytes(self):
        return 1 << 20

    def pick_config(self):
        markers = {"subject_delete_marker_ttl": 10**9} if self.world.chance(0.3) else {}
        return {"max_age": _MAX_AGE_S * 10**9, "duplicate_window": 10**9, **markers}

    def make_nemesis(self):
        faults = {self.jump_leaders_clock: 6, self.jump_every_clock: 2, self.set_clock: 4}
        faults |= {self.correct_clocks: 3} if self.corrects else {}
        nodes = self.cluster.storage
        return Nemesis(self.cluster, self.groups, nodes, self.faulty, faults, sets_clocks=False)

    def jump_leaders_clock(self):
        if node := self.cluster.leader(self.stream.group):
            self.world.reach("leader's clock jump", node.id)
            self._jump([node.actor_of(self.stream.group)])

    def jump_every_clock(self):
        self.world.reach("every clock jumps")
        self._jump(self.cluster.actors())

    def set_clock(self):
        if self.unreliable:
            node = self.random.choice(self.unreliable)
            node.clock_error_s = self.correction_s + self._pick_error_s() * self.world.chance(0.7)
            leads = node is self.cluster.leader(self.stream.group)
            self.world.reach(f"clock set on a {'leader' if leads else 'follower'}", node.id)

    def correct_clocks(self):
        if not self.correction_s:
            self.correction_s, self.trusted_from_s = self._pick_error_s(), float("inf")
            way = "forward" if self.correction_s > 0 else "back"
            self.world.reach(f"clocks corrected {way}", f"by {self.correction_s:+.1f} s")
            for node in self.cluster.storage:
                node.clock_error_s += self.correction_s

    def drain(self):
        """Once the clocks agree, new messages bear the true time, and go at theirs."""
        world, group = self.world, self.stream.group
        if self.correction_s or self.uncertain:
            for node in self.unreliable:
                node.clock_error_s = self.correction_s
            for actor in self.cluster.actors():
                actor.call_soon(lambda: None)
            world.advance(4 * _HOLD_S)
            self.trusted_from_s = min(self.trusted_from_s, world.now_s)
        last_seq = self._write_at_the_true_time()
        world.advance(_MAX_AGE_S + 2 * _STEP_S)
        if last_seq in self.cluster.machine(group).contents.live:
            raise Violation(f"sequence {last_seq} has outlived max_age")
        world.advance(2 * _STEP_S)  # for its marker
        if self.unreliable and not self.faulty and world.chance(0.5):
            self._shrink_to_a_wrong_clock(self.unreliable[0])

    def _write_at_the_true_time(self):
        """Store a message, check its time, and return its sequence."""
        began_s = self.world.now_s
        self.require_writes(self.gateways[:1], convergence.RECOVERY_S)
        contents = self.cluster.machine(self.stream.group).contents
        time_s = (contents.last_time_ns - START_NS) / 1e9 - self.correction_s
        if not began_s - _STEP_S <= time_s <= self.world.now_s + _STEP_S:
            raise Violation(f"a message is stamped {time_s - began_s:+.1f} s off")
        return contents.last_seq

    def _shrink_to_a_wrong_clock(self, node):
        """The move waits until the clock has been corrected, and then ends."""
        world, group = self.world, self.stream.group
        self._set_clock(node, self.correction_s + abs(self._pick_error_s()))
        self.meta.move(group, [node.id])
        world.advance(_HOLD_S)
        self._write_at_the_true_time()
        self._set_clock(node, self.correction_s)
        convergence.require_convergence(self.cluster, self.assignments)
        world.advance(_MAX_AGE_S)  # for the markers
        world.reach("shrunk to a corrected clock", node.id)

    def _set_clock(self, node, error_s):
        node.clock_error_s = error_s
        node.actor_of(self.stream.group).call_soon(lambda: None)
        self.world.advance(2 * _HOLD_S)

    def check(self):
        self.check_guards(self.shown())

    def _pick_error_s(self):
        return self.random.choice([-1, 1]) * self.world.spread(10, 1_000_000)

    def _jump(self, actors):
        """Jumps may follow one another, but not so that together they last for the hold."""
        jump_s, now_s = self._pick_error_s(), self.world.now_s
        actors = [a for a in actors if now_s - self._jumped_s.setdefault(a, now_s) < _HOLD_S / 3]
        for actor in actors:
            actor.clock_jump_s = jump_s
            actor.call_soon(lambda: None)
        self.world.after(self.world.spread(0.01, _HOLD_S / 2), self._end_jump, actors, jump_s)

    def _end_jump(self, actors, jump_s):
        for actor in actors:
            if actor.clock_jump_s == jump_s:
                actor.clock_jump_s = 0.0
                actor.call_soon(partial(self._record_right_clock, actor))

    def _record_right_clock(self, actor):
        if not actor.clock_jump_s:
            self._jumped_s.pop(actor, None)

    def _check_stamp(self, machine, replica, entry):
        ahead_s = (machine.contents.last_time_ns - START_NS) / 1e9 - self.world.now_s
        if ahead_s > _SLACK_S and not self.uncertain and not self.correction_s:
            raise Violation(f"a message is stamped {ahead_s:.1f} s ahead")

    def _check_expired(self, node, replica):
        """No replica has removed, or hides from readers, a message that was sent too lately."""
        contents, now_s = replica.driver.machine.contents, self.world.now_s
        if replica.driver.context.now.uncertainty_ns and not self.uncertain:
            self.uncertain = True
            self.world.reach("time uncertain", node.id)
        gone = contents.last_seq - contents.count + len(contents.expired())
        if gone == self._gone.get(node.id):
            return
        self._gone[node.id] = gone
        since_s = max(now_s - _MAX_AGE_S + _SLACK_S, self.trusted_from_s)
        for write in reversed(self.stream.history.writes.values()):
            if write.sent_s < since_s:
                break
            if write.seq and write.seq <= contents.last_seq and not contents.has(write.seq):
                age_s = now_s - write.sent_s
                raise Violation(f"{write} has expired early on {node.id}, after {age_s:.1f} s")
        if gone:
            self.world.reach("message expired")
