"""Bugs to plant, to show that the simulator finds them. Each is a patch that a test applies."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from functools import partial
from math import inf
from types import SimpleNamespace
from unittest.mock import patch

from msgspec.structs import replace

from jetray.consumer.acks.dead_letter_publisher import DeadLetterPublisher
from jetray.consumer.acks.forwarder import AckForwarder
from jetray.consumer.acks.handler import AckHandler
from jetray.consumer.api import requests as requests_module
from jetray.consumer.context import LeaderContext
from jetray.consumer.groups.ack_handler import GroupAckHandler
from jetray.consumer.groups.commit_handler import CommitHandler
from jetray.consumer.keyed.output_sender import OutputSender
from jetray.consumer.state.group_state import GroupState
from jetray.gateway.cluster.leader_sinks import LeaderSinks, _MessageBuffer
from jetray.gateway.routing.flow_window import FlowWindow
from jetray.protocol.api.stream_api import StreamConfig
from jetray.raft import peer as peer_module
from jetray.raft.leader import RaftLeader
from jetray.raft.peer import RaftPeer
from jetray.raft.progress import Progress
from jetray.raft.votes import VoteGrant
from jetray.replica.context import DriverContext
from jetray.replica.hosting.steady_clock import SteadyClock
from jetray.replica.machine import Snapshot
from jetray.replica.peers import membership_plan
from jetray.replica.peers.group_time import GroupTime
from jetray.replica.peers.reconfiguration import Reconfigurer
from jetray.roaring import BitMap64
from jetray.store.disk.files import StoreFiles
from jetray.stream.jobs import JobQueue
from jetray.stream.machine import Stream
from jetray.stream.sources.outputs import OutputIngest
from jetray.stream.state.dedupe import MessageIds
from jetray.stream.state.state import StreamState
from jetray.stream.write.admission import Admission
from jetray.stream.write.incoming import Write
from jetray.stream.write.writer import StreamWriter
from jetray.wire.gateway import ApiRequest

LOST = "is lost|committed entry changed|one sequence|is stored at|is stale"


@dataclass(frozen=True)
class Bug:
    scenario: str
    symptom: str  # a pattern for the failure
    owner: object
    name: str
    corrupt: object  # given the sound attribute, returns the faulty one
    brief: bool = True  # whether brief runs find it sooner
    first_seed: int = 0  # where the search starts: a seed that has shown it, to save time

    def planted(self):
        return patch.object(self.owner, self.name, self.corrupt(getattr(self.owner, self.name)))


BUGS = {}


def bug(scenario, symptom, owner, name, brief=True, first_seed=0):
    def register(corrupt):
        BUGS[corrupt.__name__] = Bug(scenario, symptom, owner, name, corrupt, brief, first_seed)

    return register


@bug("replication", LOST, RaftPeer, "_match_index", first_seed=302)
def follower_acks_before_its_sync(sound):
    return property(lambda peer: peer._appended_index)


@bug("replication", LOST, RaftLeader, "maybe_commit")
def leader_counts_itself_before_its_sync(sound):
    def count(leader):
        index = leader._quorum_value(
            leader._log.last_index, [each.match_index for each in leader._voters]
        )
        if index >= leader.first_index:
            leader.commit_index = max(leader.commit_index, index)

    return count


@bug("replication", "voted twice|two leaders", RaftPeer, "_on_request_vote")
def peer_votes_twice(sound):
    def on_request_vote(peer, request, now_s):
        if not request.pre_vote:
            peer.hard_state = replace(peer.hard_state, voted_for=None)
        sound(peer, request, now_s)

    return on_request_vote


@bug("replication", LOST, RaftPeer, "_grant_for")
def peer_votes_for_a_shorter_log(sound):
    return lambda peer, ask: sound(peer, ask) or VoteGrant.LOG_INTACT


@bug("replication", LOST, RaftPeer, "_grant_for")
def peer_that_lost_its_log_votes_as_if_intact(sound):
    return lambda peer, ask: sound(peer, ask) and VoteGrant.LOG_INTACT


@bug("survivor", "without its survivor", peer_module, "tally_votes")
def emptied_majority_waits_for_nobody(sound):
    return lambda members, committed, grants, _: sound(members, committed, grants, members.voters)


@bug("survivor", "was on the survivor", RaftPeer, "_on_vote_response")
def emptied_candidate_ignores_a_newer_log(sound):
    return lambda peer, vote, now_s: sound(peer, replace(vote, last_entry=(0, 0)), now_s)


@bug("replication", "is stale", RaftLeader, "confirmed_read_round", brief=False, first_seed=69)
def leader_reads_without_a_quorum(sound):
    return property(lambda leader: inf)


@bug("replication", "writes resume", RaftPeer, "suspect_leader")
def follower_waits_for_a_dead_leader(sound):
    return lambda peer, now_s: None


@bug("replication", "fall silent", Progress, "is_idle")
def idle_leader_keeps_asking(sound):
    return lambda progress, last_index, commit: False


@bug("replication", "is behind|catchup", Progress, "on_response", first_seed=64)
def leader_takes_any_answer_for_headway(sound):
    def on_response(progress, ack, last_index, now_s):
        sound(progress, ack, last_index, now_s)
        progress.last_advance_s = now_s

    return on_response


@bug("replication", "has not saved", Reconfigurer, "flush")
def leader_reports_before_its_hard_state_is_saved(sound):
    return lambda reconfigurer, quiet, _, now_s: sound(reconfigurer, quiet, True, now_s)


@bug("replication", f"{LOST}|writes resume", StoreFiles, "sync")
def store_does_not_sync_its_directory(sound):
    return lambda files, names, directory, done: sound(files, names, False, done)


@bug("streams", "is stored twice|S1 differs", MessageIds, "load")
def stream_forgets_message_ids_on_restart(sound):
    return lambda ids, part: None


@bug("clocks", "has expired early|s ahead", SteadyClock, "_has_lasted")
def clock_jump_is_followed_at_once(sound):
    def has_lasted(clock, jump_s, now_s):
        clock._jump_s = jump_s
        return True

    return has_lasted


@bug("clocks", "has expired early|s ahead", GroupTime, "_compare_voters", first_seed=25)
def leader_trusts_its_own_clock(sound):
    return lambda time: time._set(time._clock.offset_s, 0.0)


@bug("batches", "part of a batch", Stream, "snapshot")
def checkpoint_falls_within_a_batch(sound):
    return lambda stream: replace(sound(stream), index=stream._replica.applied_index)


@bug("batches", "nonstop batches", Stream, "snapshot", first_seed=196)
def checkpoint_waits_for_a_pause_in_batches(sound):
    def image(stream):
        busy = (
            stream._replica.is_leader
            and stream._replica._raft.last_index > stream._replica.applied_index
        )
        return Snapshot(0, b"") if busy else sound(stream)

    return image


@bug("consumers", "for a second time|after its ack was confirmed", LeaderContext, "flush")
def consumer_answers_before_the_commit(sound):
    def flush(context, is_removing):
        sound(context, is_removing)
        for index, _, _ in list(context._in_flight):
            context.on_committed(index)

    return flush


@bug("consumers", "dead letter twice", DeadLetterPublisher, "_headers", brief=False)
def dead_letter_has_no_message_id(sound):
    return lambda *args: sound(*args).replace(b"Nats-Msg-Id", b"Nats-Msg-No")


@bug("queues", "still there after its ack was confirmed", AckForwarder, "_committed_unremoved")
def ack_is_confirmed_before_the_removal(sound):
    return lambda forwarder: sound(forwarder) if forwarder._context.state.is_group else BitMap64()


@bug("groups", "two live leases|overtakes", GroupAckHandler, "__init__")
def new_leader_forgets_leases(sound):
    def init(handler, *args):
        sound(handler, *args)
        for member in ("m0", "m1", "m2"):
            handler.evict(member)

    return init


@bug("groups", "while it is parked", GroupAckHandler, "__init__", first_seed=81)
def new_leader_frees_parked_keys(sound):
    def init(handler, context, *args):
        sound(handler, context, *args)
        for seq in list(context.state.group.parked):
            handler.unpark(seq, skip=False)

    return init


@bug("groups", "is complete before", GroupAckHandler, "_overtakes")
def run_is_answered_in_any_order(sound):
    return lambda *_: False


@bug(
    "replays",
    "deleted before its replay is safe",
    AckHandler,
    "on_replays_delivered",
    first_seed=20,
)
def dead_letter_goes_once_its_replay_is_delivered(sound):
    def replays_delivered(handler, seqs):
        sound(handler, seqs)
        handler._finish_replays(BitMap64(seqs))

    return replays_delivered


@bug("state", "is late, and is committed", GroupState, "is_held_by", first_seed=6)
def commit_of_an_earlier_lease_counts(sound):
    return lambda group, seq, consumer_seq: group.is_leased(seq)


@bug(
    "state",
    "is late, and is|is stored 2|is delivered with",
    CommitHandler,
    "_on_commit",
    first_seed=24,
)
def commit_from_before_a_reset_counts(sound):
    def on_commit(handler, subject, payload, own_fence):
        return sound(handler, subject, payload, subject.rpartition(b".")[2])

    return on_commit


@bug("state", "finished without its effect", CommitHandler, "takes_late_acks")
def late_ack_finishes_a_message_with_state(sound):
    return True


@bug("state", "was committed, and now gets|finished without its effect", CommitHandler, "__init__")
def new_leader_forgets_what_was_committed(sound):
    def init(handler, context):
        sound(handler, context)
        context.state.keyed.committed.clear()

    return init


@bug("state", "is delivered with", LeaderContext, "uncommitted_records")
def leader_reads_a_stale_value_from_disk(sound):
    return lambda context: []


@bug("state", "is not linearizable", requests_module, "NO_VALUE", first_seed=12)
def deletion_is_shown_before_it_commits(sound):
    return replace(sound, err_code=0)


@bug("state", "is stored [2-9] times", OutputIngest, "_store")
def target_skips_repeats_only_within_its_duplicate_window(sound):
    def store(ingest, sender, request):
        state, now_ns = ingest._state, ingest._replica.now.wall_ns
        position = state.output_positions.get(request.sender)
        is_repeat = position and position.count >= request.first_number
        window_ns = state.contents.config.duplicate_window
        if is_repeat and now_ns - state.contents.last_time_ns > window_ns:
            columns = request.subjects[:1], request.headers[:1], request.payloads[:1]
            yield from ingest._stage(Write(*columns, {}))
            yield from ingest._writer.propose_draft()
        yield from sound(ingest, sender, request)

    return store


@bug("state", "the output .* overtakes", OutputSender, "_next_request")
def outputs_are_sent_newest_first(sound):
    def next_request(*args):
        request = sound(*args)
        for column in request.subjects, request.headers, request.payloads:
            column.reverse()
        return request

    return next_request


@bug("sources", "the copy has other writes|C differs", StreamState, "load")
def copy_forgets_its_place_on_restart(sound):
    def load(state, *image):
        yield from sound(state, *image)
        state.cursors.clear()

    return load


@bug("replication", "never started", membership_plan, "_is_caught_up")
def leader_counts_on_a_dead_peer(sound):
    return lambda raft, peer, now_s: True


@bug("gathering", "but one by one .* remain", Admission, "needs_own_entry")
def evictions_are_derived_for_a_whole_round(sound):
    return lambda admission, write: False


@bug("gathering", "its id is a duplicate", Admission, "has_seen")
def fast_path_forgets_the_ids_of_its_round(sound):
    return lambda admission, message_id: admission._state.ids.get(message_id) is not None


@bug("gathering", "overtook the answer", StreamWriter, "refuse")
def refusal_does_not_wait_for_its_round(sound):
    def refuse(writer, reply, error):
        writer._stream.answer_publishes(writer._gateway, [reply], writer.refusal(error))

    return refuse


def _behind_the_draft(context, action, *args):
    """Run an action that should have the open draft proposed first, and keep it from doing so."""
    draft, context.draft = context.draft, None
    action(*args)
    context.draft = context.draft or draft


@bug("drafts", "(info|get) shows .* misses", JobQueue, "submit")
def read_misses_the_open_draft(sound):
    def submit(jobs, job, traffic=None):
        if traffic and isinstance(traffic[1], ApiRequest):
            return _behind_the_draft(jobs._replica, sound, jobs, job, traffic)
        return sound(jobs, job, traffic)

    return submit


@bug("drafts", "a probe is answered", DriverContext, "on_flow_probe")
def probe_misses_the_open_draft(sound):
    return lambda context, *probe: _behind_the_draft(context, sound, context, *probe)


@bug("drafts", "answers every write", DriverContext, "step_down", first_seed=25)
def leader_drops_its_draft_as_it_steps_down(sound):
    def step_down(context, node=None):
        context.draft = None
        return sound(context, node)

    return step_down


@bug("windows", "an entry has", StreamWriter, "room_bytes")
def draft_never_closes(sound):
    def room_bytes(writer):
        writer._entry_bytes = 1 << 30
        return sound.fget(writer)

    return property(room_bytes)


@bug("windows", "an envelope has", LeaderSinks, "__init__")
def envelope_never_closes(sound):
    def init(sinks, *args):
        sound(sinks, *args)
        sinks.envelope_bytes = inf

    return init


@bug("windows", "bytes are in flight", _MessageBuffer, "add")
def window_is_charged_at_the_end_of_the_turn(sound):
    def add(buffer, *messages):
        window, later = buffer._window, asyncio.get_running_loop().call_soon
        buffer._window = SimpleNamespace(on_sent=partial(later, window.on_sent))
        sound(buffer, *messages)
        buffer._window = window

    return add


@bug("fairness", "starves", FlowWindow, "wait", first_seed=17)
def busiest_connection_goes_first(sound):
    def wait(window, resume):
        waited = vars(window).setdefault("waited", Counter())
        waited[resume] += 1
        sound(window, resume)
        window.waiters.sort(key=waited.get, reverse=True)

    return wait


@bug("fairness", "overtook", _MessageBuffer, "flush")
def envelope_is_sorted_by_subject(sound):
    def flush(buffer):
        batch = buffer._unsent
        columns = batch.subjects, batch.replies, batch.headers, batch.payloads
        for at, row in enumerate(sorted(zip(*columns, strict=True), key=lambda row: row[0])):
            for column, value in zip(columns, row, strict=True):
                column[at] = value
        sound(buffer)

    return flush


@bug("directories", "its directory alone", StoreFiles, "sync")
def replicas_of_an_actor_share_a_sync(sound):
    """A replica takes another's sync for its own, as it could if they shared a journal."""
    syncing = {}  # by actor: whose sync is under way

    def sync(files, names, directory, done):
        actor = files.disk._process
        if syncing.setdefault(actor, files) is not files and not directory:
            names = []

        def synced():
            syncing.pop(actor, None)
            done()

        sound(files, names, directory, synced)

    return sync


@bug("gets", "a get of .* is stale", StreamConfig, "local_reads")
def any_replica_answers_a_linearizable_get(sound):
    return property(lambda config: True)
