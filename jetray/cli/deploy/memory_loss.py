"""The warning that stopping a cluster empties its memory streams and consumers."""

from jetray.meta.api.node_removal import summarize_reasons
from jetray.terminal import plain


def warning(names: list[str], unknown_hosts: list[str]) -> str:
    """Say what stopping would empty, or return "" if nothing.

    `names` are the streams and consumers in memory, and `unknown_hosts` did not list theirs.
    """
    losses = []
    if names:
        losses.append(f"Stopping empties what is kept in memory: {summarize_reasons(names)}.")
    if unknown_hosts:
        losses.append(
            f"Stopping empties any memory streams and consumers on {', '.join(unknown_hosts)},"
            " whose jetray could not list them; an older one cannot."
        )
    return plain(" ".join(losses))
