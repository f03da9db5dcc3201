"""Bugs to plant, to show that the simulator finds them. Each is a patch that a test applies."""

from dataclasses import dataclass
from math import inf
from unittest.mock import patch

from msgspec.structs import replace
from pyroaring import BitMap64

from jetray.consumer.dead_letters import DeadLetters
from jetray.consumer.groups.verdicts import Verdicts
from jetray.consumer.outcomes import Outcomes
from jetray.consumer.releases import Releases
from jetray.consumer.tenure import Tenure
from jetray.raft import peer as peer_module
from jetray.raft.ballot import Grant
from jetray.raft.leader import Leader
from jetray.raft.peer import Peer
from jetray.raft.progress import Progress
from jetray.replica import steps
from jetray.replica.group_time import GroupTime
from jetray.replica.machine import Image
from jetray.replica.steady_clock import SteadyClock
from jetray.replica.steering import Steering
from jetray.store.files import Files
from jetray.stream.dedupe import MessageIds
from jetray.stream.machine import Stream
from jetray.stream.state import State

LOST = "is lost|committed entry changed|one sequence|is stored at|is stale"


@dataclass(frozen=True)
class Bug:
    scenario: str
    symptom: str  # a pattern for the failure
    owner: object
    name: str
    corrupt: object  # given the sound attribute, returns the faulty one
    brief: bool = True  # whether brief runs find it sooner

    def planted(self):
        return patch.object(self.owner, self.name, self.corrupt(getattr(self.owner, self.name)))


BUGS = {}


def bug(scenario, symptom, owner, name, brief=True):
    def register(corrupt):
        BUGS[corrupt.__name__] = Bug(scenario, symptom, owner, name, corrupt, brief)

    return register


@bug("replication", LOST, Peer, "_durable")
def follower_acks_before_its_sync(sound):
    return property(lambda peer: peer._matched)


@bug("replication", LOST, Leader, "count")
def leader_counts_itself_before_its_sync(sound):
    def count(leader):
        index = leader._agreed(leader._log.last_index, [each.durable for each in leader._voters])
        if index >= leader.first_index:
            leader.commit = max(leader.commit, index)

    return count


@bug("replication", "voted twice|two leaders", Peer, "_on_ask_vote")
def peer_votes_twice(sound):
    def on_ask_vote(peer, ask, now_s):
        if not ask.pre:
            peer.ballot = replace(peer.ballot, voted_for=None)
        sound(peer, ask, now_s)

    return on_ask_vote


@bug("replication", LOST, Peer, "_judge")
def peer_votes_for_a_shorter_log(sound):
    return lambda peer, ask: sound(peer, ask) or Grant.WHOLE


@bug("replication", LOST, Peer, "_judge")
def peer_that_lost_its_log_vouches(sound):
    return lambda peer, ask: sound(peer, ask) and Grant.WHOLE


@bug("survivor", "without its survivor", peer_module, "count")
def emptied_majority_waits_for_nobody(sound):
    return lambda members, committed, grants, _: sound(members, committed, grants, members.voters)


@bug("survivor", "was on the survivor", Peer, "_on_vote")
def emptied_candidate_ignores_a_newer_log(sound):
    return lambda peer, vote, now_s: sound(peer, replace(vote, last=(0, 0)), now_s)


@bug("replication", "is stale", Leader, "confirmed_round")
def leader_reads_without_a_quorum(sound):
    return property(lambda leader: inf)


@bug("replication", "writes resume", Peer, "lose_leader")
def follower_waits_for_a_dead_leader(sound):
    return lambda peer, now_s: None


@bug("replication", "fall silent", Progress, "settled")
def idle_leader_keeps_asking(sound):
    return lambda progress, last_index, commit: False


@bug("replication", "is behind", Progress, "hear")
def leader_takes_any_answer_for_headway(sound):
    def hear(progress, ack, last_index, now_s):
        sound(progress, ack, last_index, now_s)
        progress.gained_s = now_s

    return hear


@bug("replication", "has not saved", Steering, "flush")
def leader_reports_before_its_ballot_is_saved(sound):
    return lambda steering, wanted, quiet, _, now_s: sound(steering, wanted, quiet, True, now_s)


@bug("replication", f"{LOST}|writes resume", Files, "sync")
def store_does_not_sync_its_directory(sound):
    return lambda files, names, directory, done: sound(files, names, False, done)


@bug("streams", "is stored twice|S differs", MessageIds, "load")
def stream_forgets_message_ids_on_restart(sound):
    return lambda ids, part: None


@bug("clocks", "has expired early|s ahead", SteadyClock, "_has_lasted")
def clock_jump_is_followed_at_once(sound):
    def has_lasted(clock, jump_s, now_s):
        clock._jump_s = jump_s
        return True

    return has_lasted


@bug("clocks", "has expired early|s ahead", GroupTime, "_compare_voters")
def leader_trusts_its_own_clock(sound):
    return lambda time: time._set(time._site.clock.offset_s, 0.0)


@bug("batches", "part of a batch", Stream, "image")
def checkpoint_falls_within_a_batch(sound):
    return lambda stream: replace(sound(stream), index=stream._port.applied)


@bug("batches", "nonstop batches", Stream, "image")
def checkpoint_waits_for_a_pause_in_batches(sound):
    def image(stream):
        busy = stream._port.leading and stream._port._raft.last_index > stream._port.applied
        return Image(0, b"") if busy else sound(stream)

    return image


@bug("consumers", "for a second time|after its ack was confirmed", Tenure, "flush")
def consumer_answers_before_the_commit(sound):
    def flush(tenure):
        sound(tenure)
        tenure.applied(inf)

    return flush


@bug("consumers", "dead letter twice", DeadLetters, "_headers", brief=False)
def dead_letter_has_no_message_id(sound):
    return lambda *args: sound(*args).replace(b"Nats-Msg-Id", b"Nats-Msg-No")


@bug("queues", "still there after its ack was confirmed", Releases, "_remove")
def ack_is_confirmed_before_the_removal(sound):
    def remove(releases, seqs):
        releases._end_round()
        sound(releases, seqs)

    return remove


@bug("groups", "two live leases|overtakes", Verdicts, "__init__")
def new_leader_forgets_leases(sound):
    def init(verdicts, *args):
        sound(verdicts, *args)
        for member in ("m0", "m1", "m2"):
            verdicts.evict(member)

    return init


@bug("groups", "while it is parked", Verdicts, "__init__")
def new_leader_frees_parked_keys(sound):
    def init(verdicts, tenure, *args):
        sound(verdicts, tenure, *args)
        for seq in list(tenure.state.holds.parked):
            verdicts.unpark(seq, skip=False)

    return init


@bug("groups", "is complete before", Verdicts, "_overtakes")
def run_is_answered_in_any_order(sound):
    return lambda *_: False


@bug("replays", "deleted before its replay is safe", Outcomes, "replays_delivered")
def dead_letter_goes_once_its_replay_is_delivered(sound):
    def replays_delivered(outcomes, seqs):
        sound(outcomes, seqs)
        outcomes._finish_replays(BitMap64(seqs))

    return replays_delivered


@bug("sources", "the copy has other writes|C differs", State, "load")
def copy_forgets_its_place_on_restart(sound):
    def load(state, *image):
        feed = sound(state, *image)
        state.places.clear()
        return feed

    return load


@bug("replication", "never started", steps, "_current")
def leader_counts_on_a_dead_peer(sound):
    return lambda raft, peer, now_s: True
