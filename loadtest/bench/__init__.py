"""`make bench`: jetray beside nats-server, in one run."""
