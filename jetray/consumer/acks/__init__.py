"""What becomes of a message after its delivery. Start with `handler.py`.

docs/internals/ack.md follows one ack from the client to its confirmation.
"""
