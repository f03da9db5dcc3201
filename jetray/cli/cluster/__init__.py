"""The commands that inspect and operate a running cluster.

Start with `status.py`.
"""
