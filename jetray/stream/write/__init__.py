"""The leader's one way to add messages to the log: admit, stage in a draft, propose, answer.

Start at `admission.py`, then `writer.py`. Publishes, sources, schedules and restores all end here.
"""
