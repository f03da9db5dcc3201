"""Puts load on jetray, for three purposes.

- `locustfile` and `scenarios/`: Locust users, whose run ends with an audit of every message.
- `bench/`: the benchmark beside nats-server.
- `measure/`: measurements of jetray at size, such as a million keys or a large backup.

`brokers` starts the brokers for all three, `processes` measures them, and `client` makes requests
of them, as `retrying` does through outages. `clients/` holds the Go programs that put load on them.
`overhead` measures `jetray.locust` itself.
"""
