"""Streams as Ray Data datasets. See docs/guides/ray-data.md.

Start reading at `datasets`, which has the public calls. `tasks` has what runs on Ray. The other
modules need only Arrow: `reader` and `writer` move batches of `rows` over a `connection`.
"""

from jetray.data.datasets import read_stream, write_stream
from jetray.data.errors import StreamError
from jetray.login import Login

__all__ = ["Login", "StreamError", "read_stream", "write_stream"]
