"""NATS framing, headers, subjects, API structs and error codes."""
