"""`jetray deploy` on a stock Ray cluster, on test hosts. `make test-existing-ray` runs it."""
