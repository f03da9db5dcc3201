"""The configuration of a cluster.

Start with `schema.py`, which has the settings. `config_file.py` reads them from YAML.
"""
