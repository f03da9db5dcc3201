"""Watches the free space of a node's disk, and keeps the node's reserve filled."""

import logging
import shutil
from pathlib import Path

from jetray.actors.reserve import DiskReserve
from jetray.store.limits import MIB, Limits

_log = logging.getLogger(__name__)


class DiskSpace:
    """Knows whether a node's disk is full, and logs each change."""

    def __init__(self, directory: Path, limits: Limits) -> None:
        self.full = False
        self._directory = directory
        self._limits = limits
        self._reserve = DiskReserve(directory)
        self._reserve.drop_if_sparse()
        self._reserve_low = False

    def check(self) -> None:
        """Refill the reserve as far as there is room, and then measure what is free."""
        limits = self._limits
        self._reserve.refill(limits.reserve_file_bytes)
        try:
            free_bytes = shutil.disk_usage(self._directory).free
        except OSError:  # a failed disk has no room either
            self.full = True
            return
        full = free_bytes < limits.reserve_bytes
        reserve_low = full and self._reserve.size_bytes < limits.reserve_file_bytes // 2
        if full and not self.full:
            _log.error(
                "the disk of %s is full, so streams refuse publishes: %.1f MB are free, and"
                " replica.store.reserve_bytes is %.1f MB. Purge or delete streams, or free space",
                self._directory,
                free_bytes / MIB,
                limits.reserve_bytes / MIB,
            )
        elif self.full and not full:
            _log.info("the disk of %s has room again", self._directory)
        if reserve_low and not self._reserve_low:
            _log.error(
                "over half of this node's disk reserve is spent, so its followers store no more"
                " messages. Once all is spent, acks and purges fail too"
            )
        self.full, self._reserve_low = full, reserve_low
