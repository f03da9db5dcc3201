"""Seeded random requests, sent to jetray and to nats-server, whose answers must agree."""
