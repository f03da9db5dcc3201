"""What a member does with each lease: calls the handler on its messages, and answers for them.

`lease` has the data. `calls` runs the handler under the watchdog, and `batches` gathers leases for
a handler that takes a list. `answers` sends the acks, commits, naks and terms.
"""
