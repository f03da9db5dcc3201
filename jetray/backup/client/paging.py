"""Reads every name of a paged, sorted listing, while other names come and go.

A name that exists throughout the listing is never missed.
"""

from collections.abc import Awaitable, Callable
from typing import Any


async def all_names(page_at: Callable[[int], Awaitable[dict[str, Any]]], field: str) -> list[str]:
    """`page_at` gives the response for an offset, and `field` is where that has the names.

    A deletion moves later names to lower offsets, so consecutive pages could miss one. Pages
    therefore overlap, and one that has no name in common with those before it is read again from
    further back.
    """
    names: set[str] = set()
    offset = 0
    while True:
        page = await page_at(offset)
        found, half = page[field] or [], max(page["limit"] // 2, 1)
        if offset and names.isdisjoint(found):
            offset = max(offset - half, 0)
            continue
        names.update(found)
        if not found or offset + len(found) >= page["total"]:
            return sorted(names)
        offset += half
