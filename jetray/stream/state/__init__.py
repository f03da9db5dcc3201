"""What every replica of a stream holds, and the searches over it.

Start at `entries.py` for what the log holds, then `state.py` for how each entry applies,
`contents.py` for the messages and `registry.py` for the consumers. Nothing here proposes an entry
or sends an envelope.
"""
