"""End-to-end tests of running a cluster: `jetray up`, failover, security and reloads."""
