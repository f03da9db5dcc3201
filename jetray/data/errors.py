"""The errors of reading and writing a stream in bulk."""


class StreamError(Exception):
    """A stream could not be read or written. The message names the cause."""


class Interrupted(Exception):
    """The connection broke, or the stream had no leader. The step may be tried again."""
