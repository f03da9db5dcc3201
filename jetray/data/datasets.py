"""`read_stream` and `write_stream`. Ray and Arrow are imported only when one is called."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from jetray.extras import require
from jetray.login import Login

if TYPE_CHECKING:
    from ray.data import Dataset

_MODULES = "pyarrow", "pandas"


def read_stream(
    stream: str,
    *,
    filter: str | Sequence[str] = ">",
    start_sequence: int | None = None,
    end_sequence: int | None = None,
    start_time: datetime | None = None,
    end_time: datetime | None = None,
    servers: str | Sequence[str] | None = None,
    login: Login | None = None,
    override_num_blocks: int | None = None,
) -> "Dataset":
    """Return the messages that a stream has now, in order, as a lazy dataset. None is consumed.

    The columns are `sequence`, `time`, `subject`, `headers` and `data`. `filter` is one subject
    filter or several. Each bound is inclusive, except `end_time`. `override_num_blocks` sets the
    number of read tasks. Without `servers` or `login`, they come from `NATS_URL`, `NATS_TOKEN` and
    the like. Raises `StreamError` if the stream cannot be reached.
    """
    require("data", "read_stream", *_MODULES)
    from jetray.data.ranges import resolve_range
    from jetray.data.tasks.access import Access
    from jetray.data.tasks.datasource import read_range

    filters = [filter] if isinstance(filter, str) else list(filter)
    if not filters:
        raise ValueError("filter is an empty list, which no subject passes")
    _check_positive("override_num_blocks", override_num_blocks)
    access = Access(servers, login)
    wanted = access.run_in_driver(
        lambda connection: resolve_range(
            connection,
            stream,
            () if ">" in filters else filters,
            start_sequence=start_sequence,
            end_sequence=end_sequence,
            start_time=start_time,
            end_time=end_time,
        )
    )
    return read_range(access, wanted, override_num_blocks)


def write_stream(
    dataset: "Dataset",
    stream: str,
    *,
    subject: str | None = None,
    servers: str | Sequence[str] | None = None,
    login: Login | None = None,
    concurrency: int = 1,
) -> int:
    """Store each row as one message, once even if its task is retried, and return how many.

    A row goes to `subject`, or else to that of its `subject` column. Its `data` and `headers`
    columns make the message, and without `data` the row is written as JSON. With a `concurrency`
    above 1, that many tasks write at once, and only each task keeps its order.

    Raises `StreamError`, which says how many rows were stored. Each call is a new write.
    """
    require("data", "write_stream", *_MODULES)
    from jetray.data.tasks.access import Access
    from jetray.data.tasks.datasink import write_dataset

    _check_positive("concurrency", concurrency)
    return write_dataset(dataset, Access(servers, login), stream, subject, concurrency)


def _check_positive(name: str, number: int | None) -> None:
    if number is not None and number < 1:
        raise ValueError(f"{name} is {number}, but must be at least 1")
