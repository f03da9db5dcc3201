"""What a leader logs without a request: new configs, expiry, schedules and clock corrections.

Start at `maintenance.py`.
"""
