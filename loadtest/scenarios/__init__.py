"""What the Locust users of `loadtest/locustfile.py` do, and the audit that ends their run."""
