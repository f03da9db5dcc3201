"""The meta state machine: desired state, placement and reconciling."""
