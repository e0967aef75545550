"""Users' files and arrays, as a stream of checked batches."""

from lifestream_storage.reading.locations import expand, fingerprint
from lifestream_storage.reading.table import Table, open_tables

__all__ = ["Table", "expand", "fingerprint", "open_tables"]
