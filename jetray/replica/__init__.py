"""The driver that joins Raft, the store and one state machine."""
