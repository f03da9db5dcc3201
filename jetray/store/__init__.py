"""One replica's storage: its Raft log, its checkpoint and its messages. Start at `store.py`.

Each folder imports only those after it: `recovery`, `checkpoint`, `messages` and `log`, `disk`,
`format`. The Raft log is also the message store, so a message is written once.
"""
