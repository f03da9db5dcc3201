"""The `jetray` command.

Start with `main.py`, which lists the commands, and `target.py`, which finds the cluster that a
command is for. `deploy/` starts and stops clusters, `cluster/` operates a running one, and
`backup/` takes and restores backups.
"""
