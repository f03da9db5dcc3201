"""What `loadtest.measure.backlogs` imports."""

from loadtest.retrying import STREAM_NOT_FOUND, api

__all__ = ["STREAM_NOT_FOUND", "api"]
