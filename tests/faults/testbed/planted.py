"""Bugs to plant in the real actors. Each names a scenario, and the promise that it then breaks."""

from dataclasses import replace

from jetray.actors.replica.disk import RealDisk
from tests.sim.planted import BUGS as SIMULATED
from tests.sim.planted import Bug


def _skip_logs(original):
    def sync(disk, names, directory, done):
        original(disk, [name for name in names if not name.endswith(".log")], directory, done)

    return sync


BUGS = {
    "log_is_not_synced": Bug("power_loss_everywhere", "durable", RealDisk, "sync", _skip_logs),
    "ack_is_confirmed_early": replace(
        SIMULATED["ack_is_confirmed_before_the_removal"], scenario="storm", symptom="visible"
    ),
    "output_is_stored_again": replace(
        SIMULATED["target_skips_repeats_only_within_its_duplicate_window"],
        scenario="target_away",
        symptom="exact",
    ),
}
