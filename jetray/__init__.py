"""A message broker that speaks NATS and JetStream and runs on Ray.

`docs/internals/README.md` gives the order in which to read the packages.
"""

from jetray.compiled import prefer_builds

prefer_builds()
