"""All that a meta replica keeps only while it leads.

A turn's decisions become one update, and are answered once that has committed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import json

from jetray.meta.catalog import Catalog, NodeRecord, encode_update
from jetray.meta.consumers import take_roster
from jetray.meta.draft import Draft
from jetray.meta.letters import HELLO_S, Hello
from jetray.meta.limits import Limits
from jetray.meta.nodes import Nodes
from jetray.meta.presence import Presence
from jetray.meta.queries import QUERIES
from jetray.meta.reconciler import Reconciler
from jetray.meta.recovery import Recoveries
from jetray.meta.restores import Restores
from jetray.meta.streams import Streams
from jetray.protocol import errors
from jetray.protocol.cluster_api import cluster_info
from jetray.protocol.errors import ApiError
from jetray.protocol.letters import META_GROUP, Address
from jetray.protocol.roster import Roster, RosterHeld
from jetray.protocol.traffic import Request, Response
from jetray.replica.machine import Port
from jetray.stream.step_down import step_down

Handler = Callable[[Request], dict[str, Any]]
Outcome = Callable[[], None]


class Leader:
    def __init__(self, port: Port, committed: Catalog, presence: Presence, limits: Limits) -> None:
        self._port = port
        self._presence = presence
        self._draft = draft = Draft(committed)
        self.reconciler = Reconciler(port, draft, presence, limits)
        self._streams = streams = Streams(port, draft, self.reconciler, limits)
        nodes = Nodes(port, draft, presence, self.reconciler, streams)
        self._restores = Restores(port, draft, self.reconciler, streams)
        self._handlers: dict[str, Handler] = {
            **{action: partial(query, draft.catalog) for action, query in QUERIES.items()},
            **self._restores.handlers,
            "STREAM.CREATE": streams.create,
            "STREAM.UPDATE": streams.update,
            "STREAM.DELETE": streams.delete,
            "STREAM.CANCEL_MOVE": streams.cancel_move,
            "STREAM.PEER.REMOVE": streams.remove_peer,
            "STREAM.MOVE": streams.move,
            "STREAM.RECOVER": Recoveries(draft, presence, self.reconciler).recover,
            "CONSUMER.PEER.REMOVE": streams.remove_consumer_peer,
            "META.INFO": lambda _: cluster_info(port.view()),
            "META.LEADER.STEPDOWN": self._step_down,
            "SERVER.EVACUATE": partial(nodes.set_server_state, "draining"),
            "SERVER.REMOVE": partial(nodes.set_server_state, "removed"),
            "NODE.DRAIN": partial(nodes.set_state, "draining"),
            "NODE.REMOVE": nodes.remove,
            "NODE.MOVE_MEMORY": nodes.move_memory,
            "NODE.RESUME": partial(nodes.set_state, "active"),
            "CLUSTER.INFO": nodes.view,
            "CLUSTER.REBALANCE": nodes.rebalance,
        }
        self._waiting: list[tuple[Outcome, Outcome | None]] = []  # if committed, and if unsure
        self._early: list[tuple[Address, Request]] = []  # came before it knew which nodes work
        self._look_s = port.now.mono_s

    def hello(self, hello: Hello) -> None:
        node, draft = hello.node, self._draft
        known = draft.catalog.nodes.get(node.id)
        if known is None or known.info != node:
            draft.put_node(NodeRecord(node, known.state if known else "active"))
            self.reconciler.node_changed(node.id)
            self._streams.refused.clear()
        draft.clear(node.id, hello.cleared)

    def roster(self, sender: Address, roster: Roster) -> None:
        held = take_roster(self._draft, self.reconciler, sender, roster)
        self._waiting.append((partial(self._port.tell, sender, RosterHeld(held)), None))

    def request(self, gateway: Address, request: Request) -> None:
        if request.action not in QUERIES and not self._informed:
            self._early.append((gateway, request))
            return
        edits = self._draft.edits
        try:
            if request.action not in self._handlers:
                raise errors.BAD_REQUEST()
            fields = self._handlers[request.action](request)
        except ApiError as error:
            fields = {"error": error.body}
        # A change that may yet commit must not be asked of the next leader as well.
        unsure = json.encode({"error": errors.CLUSTER_UNAVAILABLE().body})
        lost = Response(request.id, unsure if self._draft.edits > edits else None)
        answer = partial(self._port.answer, gateway)
        done = Response(request.id, json.encode(fields))
        self._waiting.append((partial(answer, done), partial(answer, lost)))

    def flush(self) -> None:
        port, now_s = self._port, self._port.now.mono_s
        if self._informed:
            self._work(now_s)
        else:
            port.wake(self._presence.informed_s)
        update = self._draft.take()
        if update is not None:
            port.propose(encode_update(update))
        waiting, self._waiting = self._waiting, []
        for done, lost in waiting:
            port.read(done, lost)

    def resign(self) -> None:
        for _, lost in self._waiting:
            if lost is not None:
                lost()
        for gateway, request in self._early:
            self._port.answer(gateway, Response(request.id, None))

    @property
    def _informed(self) -> bool:
        catalog = self._draft.catalog
        return self._presence.informed([*catalog.nodes, *catalog.nodes_of(META_GROUP)])

    def _work(self, now_s: float) -> None:
        early, self._early = self._early, []
        for gateway, request in early:
            self.request(gateway, request)
        if now_s >= self._look_s:
            self._look_s = now_s + HELLO_S
            self.reconciler.look_at_nodes()
            self._restores.expire()
        self.reconciler.run()
        self._port.wake(now_s if self.reconciler.busy else self._look_s)

    def _step_down(self, request: Request) -> dict[str, Any]:
        step_down(self._port, request.body)
        return {"success": True}
