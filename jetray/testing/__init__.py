"""A real broker inside a test's own process, without Ray. See docs/guides/testing.md.

`broker` is what tests use. It runs the `nodes` on the event `loop` of a thread of its own, and
`draining` runs a handler on the caller's loop. `jetray.pytest_plugin` offers it as a fixture.
"""

from jetray.protocol.api.commit_api import Output
from jetray.testing.broker import Broker
from jetray.testing.draining import DrainResult
from jetray.testing.messages import MessageWithState, with_state

__all__ = ["Broker", "DrainResult", "MessageWithState", "Output", "with_state"]
