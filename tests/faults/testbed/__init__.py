"""What a trial runs on: test hosts, their disks, and the brokers that they run."""
