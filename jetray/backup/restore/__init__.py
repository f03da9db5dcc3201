"""Turns a backup into what a restore needs: a config, consumers and messages.

Start at `source.py`.
"""
