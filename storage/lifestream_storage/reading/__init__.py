"""Users' files and arrays, as a stream of checked batches."""

from lifestream_storage.reading.opening import fingerprint
from lifestream_storage.reading.search import expand
from lifestream_storage.reading.table import Table, open_tables

__all__ = ["Table", "expand", "fingerprint", "open_tables"]
