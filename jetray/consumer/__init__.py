"""The consumer state machine: delivery and acks."""
