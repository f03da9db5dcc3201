"""The names of the files in a backup's directory, and in a set's.

Each list of files has the summaries first, so deleting in that order never leaves a summary without
its data.
"""

# An increment has names of its own, so that no other tool takes it for a whole backup.
FULL_FILES = ("backup.json", "stream.arc.s2")
EARLIER_DATA = "stream.tar.s2"  # earlier `nats` CLIs gave the data this name, whatever its format
INCREMENT_FILES = ("increment.json", "increment.s2")
# Summaries come first, so that deleting in this order never leaves one without its data.
ALL_FILES = (FULL_FILES[0], INCREMENT_FILES[0], FULL_FILES[1], INCREMENT_FILES[1], EARLIER_DATA)
LISTING_FILE = "streams.json"  # of a set; no stream's name has a dot
NEW_DATA = "data.partial"
PENDING_SUFFIX = ".new"  # ends the name of a summary whose data may still be `NEW_DATA`
PENDING_FILES = (FULL_FILES[0] + PENDING_SUFFIX, INCREMENT_FILES[0] + PENDING_SUFFIX)
REPLACED_DIR = "replaced.d"  # a backup that was replaced, and is still needed
TO_KEEP_FILE = "replaced.partial"  # lists the files that are on their way to `REPLACED_DIR`
LOCK_FILE = "write.lock"  # in a bucket, while a command writes to the directory
