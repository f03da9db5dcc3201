"""Real shortages for a test: a limit on open files, and a small disk."""

import errno
import os
import resource
from contextlib import ExitStack, contextmanager

from tests.faults.testbed.test_disk import booted


@contextmanager
def file_limit(most):
    """Lowers this process's limit on open files."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextmanager
def no_free_descriptors():
    """Holds every descriptor that is free. Yields a function that takes any freed since."""

    def take():
        try:
            while True:
                held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            assert error.errno == errno.EMFILE

    with file_limit(min(1024, resource.getrlimit(resource.RLIMIT_NOFILE)[0])), ExitStack() as held:
        take()
        yield take


@contextmanager
def small_disk(directory):
    """Yields a `Disk` of the fault tests: an ext4 of its own, which `fill` fills."""
    with booted(directory) as machine:
        yield machine.disk
