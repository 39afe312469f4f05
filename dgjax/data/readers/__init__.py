"""Folders, lists, tables, archives, TFDS and parquet. Each gives the same rows: see `data/listing.py`."""
