"""What the parts of a node actor share.

The context holds services only. Each piece of the node's state belongs to one of the parts.
"""

from msgspec import Struct

from jetray.actors import control
from jetray.actors.data_dir.catalog_store import RunInThread
from jetray.actors.spec import NodeSpec
from jetray.actors.task_scope import TaskScope
from jetray.link.transport import LinkTransport
from jetray.wire.envelope import Address


class NodeContext(Struct, frozen=True):
    """A node's id and spec, and the means to send messages and run work."""

    id: str
    spec: NodeSpec
    transport: LinkTransport
    scope: TaskScope
    in_thread: RunInThread  # one thread, so blocking calls run in the order they were made

    def send(self, message: control.Control, *receivers: Address) -> None:
        control.send(self.transport, message, *receivers)
