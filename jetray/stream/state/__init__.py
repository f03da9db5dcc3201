"""What every replica of a stream holds, and the searches over it.

Start at `entries.py` for what the log holds, then `state.py` for how each entry applies, and
`contents.py` for the messages. Nothing here proposes an entry or sends an envelope.
"""
