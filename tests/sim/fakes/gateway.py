"""The process that runs a real gateway, on a simulated event loop and simulated sockets."""

from random import Random

from msgspec import json

from jetray.gateway.api import call_table
from jetray.gateway.api.dispatch import ApiDispatcher
from jetray.gateway.api.replica_client import Query
from jetray.gateway.auth.config import DEFAULT_ACCOUNT
from jetray.gateway.gateway import Gateway
from jetray.gateway.limits import Limits
from jetray.gateway.runtime import Runtime
from jetray.gateway.settings import GatewaySettings
from jetray.meta.machine import MetaMachine
from jetray.wire.api_call import declared_in
from tests.sim.fakes.event_loop import EventLoop
from tests.sim.fakes.process import GATEWAY_MAILBOX, Process

ACCOUNT = DEFAULT_ACCOUNT

_OWNERS = *call_table.OF_STREAM, *call_table.OF_CONSUMER, *call_table.OF_META, MetaMachine
_CALLS = {call.action: call for call in declared_in(*_OWNERS)}
_DEFAULT_LIMITS = Limits()


class GatewayActor(Process):
    """It shares its node's partitions and none of its deaths, so clients remember what they saw.

    A share `cut_share` of the reads from its clients end at a random byte.
    """

    def __init__(self, node, limits=_DEFAULT_LIMITS, cut_share=0.0):
        super().__init__(node, GATEWAY_MAILBOX)
        self.limits, self.cut_share = limits, cut_share
        self.connection_count = 0
        self._flush_scheduled = False
        self._loop = EventLoop(lambda: self._origin_s + self.world.now_s)
        settings = GatewaySettings(name=self.node_name(node.id), limits=limits)
        random = Random(self.world.random.getrandbits(64))
        runtime = Runtime(self._loop, random, lambda: int(self.world.now_s * 1e9))
        with self._loop:
            self.gateway = Gateway(
                self.address, self, runtime, settings, node.catalog, self._create_api
            )
            self.gateway.start(4222)
        self.on_link_changed = self.gateway.on_link_changed
        self.on_directory_changed = self.gateway.on_directory_changed
        node.permanent[GATEWAY_MAILBOX] = self
        node.publish()
        self.world.on_end.append(self._end)

    def accept(self, socket):
        def connect():
            socket.connection = self.gateway.accept(socket)

        self.connection_count += 1
        self.call_soon(connect)

    def leader(self, group):
        return group and self.gateway.leader_table.leader(group)

    def request(self, group, action, names, body, answered):
        """Ask a group's leader once, behind all that has been routed. Returns its address, if any.

        `answered` gets the decoded answer, if the leader gives one.
        """
        if to := self.leader(group):
            self.request_at(to, action, names, b"" if body is None else json.encode(body), answered)
        return to

    def request_at(self, to, action, names, body, answered):
        def done(sent):
            if not sent.exception() and sent.result() is not None:
                self.world.after(0, answered, json.decode(sent.result()))

        query = Query(_CALLS[action], ACCOUNT, names, body)
        self.call_soon(lambda: self._replicas.request(to, query).add_done_callback(done))

    def deliver(self, envelope):
        self.schedule_flush()
        self.gateway.deliver(envelope)

    def schedule_flush(self):
        self._flush_scheduled = True

    def run_turn(self):
        with self._loop:
            return super().run_turn()

    def end_turn(self):
        self._loop.run_once()
        if self._flush_scheduled:
            self.gateway.flush()
            self._flush_scheduled = False
        return self._loop.deadline_s

    def _create_api(self, context):
        self._replicas = context.replicas
        return ApiDispatcher(context)

    def _end(self):
        with self._loop:
            self._loop.cancel_tasks()
