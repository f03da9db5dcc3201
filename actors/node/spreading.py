"""Works out which of a node's actors have replicas that would be better off in another."""

from jetray.actors.limits import UNEVEN_SHARE
from jetray.actors.node.actor_pool import ActorHandle, ActorPool
from jetray.replica.assignment import RaftGroupKind


def surpluses(pool: ActorPool, kind: RaftGroupKind) -> list[tuple[ActorHandle, int]]:
    """Return each actor that should give up replicas of a kind, and how many.

    Guests come first, and then the most loaded actors. There are none unless a spare or an actor
    of that kind can take them.
    """
    if pool.can_assign_spare(kind):
        least = 0
    elif target := pool.least_loaded(kind, [kind]):
        least = len(target.groups)
    else:
        return []
    actors = [each for each in pool.actors.values() if each.linked and not each.stopping]
    found = []
    for actor in sorted(actors, key=lambda each: (each.kind == kind, -each.load[kind])):
        load = actor.load[kind]
        if load and actor.kind != kind:
            found.append((actor, load))
        elif load - least > max(1, least // UNEVEN_SHARE):
            found.append((actor, (load - least) // 2))
    return found
