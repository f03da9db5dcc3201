"""The consumer state machine: delivery and acks, for plain consumers and for message groups.

Start with `machine.py`, which the replica driver calls. Then read `leader.py`, which runs the parts
below, and `context.py`, through which they all propose commands and send messages.

    state/      the replicated state, and the commands that change it
    feed/       reading from the stream, and calls to its leader
    acks/       acks, naks, timeouts and dead letters; its `__init__` traces the path of an ack
    delivery/   choosing the next messages, and sending them to pulls or to a push subject
    keyed/      the values and the outputs of a group with state
    groups/     what a message group does in place of a plain consumer's acks and dispatcher
    api/        info, reset and the other API calls

Each folder imports only those listed before it, and none imports `stream` or `meta`.
"""
