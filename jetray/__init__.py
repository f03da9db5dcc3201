"""A message broker that speaks NATS and JetStream and runs on Ray."""
