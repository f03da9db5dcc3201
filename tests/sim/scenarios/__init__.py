"""Each scenario is a workload, and the promises that it checks."""

from tests.sim.scenarios.replication import Replication

SCENARIOS = {"replication": Replication}
