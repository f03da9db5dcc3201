"""Takes and restores backups over a NATS connection. Start at `client.py`."""
