"""Message groups: one key's messages in order, under one lease at a time."""
