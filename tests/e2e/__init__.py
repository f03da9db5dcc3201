"""End-to-end tests: real clients against complete clusters, often beside nats-server."""
