"""Exports a stream to a Parquet, JSON Lines or CSV file, and imports such files. Needs no Ray.

Start reading at `exporting` and `importing`. Each format has a module, which `formats` lists.
"""
