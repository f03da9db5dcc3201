"""The bytes on disk: checksummed records and sealed files, and runs of messages.

Start at `records.py`. Nothing here touches a disk.
"""
