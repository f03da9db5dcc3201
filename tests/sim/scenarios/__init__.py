"""Each scenario is a workload, and the promises that it checks."""

from tests.sim.scenarios.batches import Batches
from tests.sim.scenarios.clocks import Clocks
from tests.sim.scenarios.consumers import Consumers
from tests.sim.scenarios.disaster import Disaster
from tests.sim.scenarios.groups import Groups
from tests.sim.scenarios.placement import Placement
from tests.sim.scenarios.queues import Queues
from tests.sim.scenarios.recovery import Recovery
from tests.sim.scenarios.replays import Replays
from tests.sim.scenarios.replication import Replication
from tests.sim.scenarios.rounds.directories import Directories
from tests.sim.scenarios.rounds.drafts import Drafts
from tests.sim.scenarios.rounds.gathering import Gathering
from tests.sim.scenarios.rounds.gets import Gets
from tests.sim.scenarios.rounds.windows import Fairness, Windows
from tests.sim.scenarios.sources import Sources
from tests.sim.scenarios.state import State
from tests.sim.scenarios.streams import Streams
from tests.sim.scenarios.survivor import Survivor

SCENARIOS = {
    "replication": Replication,
    "streams": Streams,
    "clocks": Clocks,
    "batches": Batches,
    "consumers": Consumers,
    "queues": Queues,
    "groups": Groups,
    "replays": Replays,
    "sources": Sources,
    "placement": Placement,
    "state": State,
    "recovery": Recovery,
    "disaster": Disaster,
    "survivor": Survivor,
    "gathering": Gathering,
    "drafts": Drafts,
    "windows": Windows,
    "fairness": Fairness,
    "directories": Directories,
    "gets": Gets,
}
