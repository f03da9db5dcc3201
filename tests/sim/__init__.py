"""The real cores over a fake disk, network and clock. `docs/testing.md` explains it."""
