"""The backup format of NATS 2.15, and the tools that work on it without a server."""
