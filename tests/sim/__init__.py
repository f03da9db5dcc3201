"""The real cores over a fake disk, network and clock. `docs/internals/testing.md` explains it."""
