"""A message broker that speaks NATS and JetStream and runs on Ray."""

from jetray.compiled import prefer_builds

prefer_builds()
