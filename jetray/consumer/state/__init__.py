"""What a consumer replicates. Start with `commands.py`, then `DeliveryState.apply`.

Every replica applies committed entries to its state. A leader also applies each command at once
to a speculative copy, in `LeaderContext.propose`.
"""
