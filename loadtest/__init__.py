"""Load for jetray: the benchmark beside nats-server, and Locust scenarios."""
