"""A stream of rows, written as one Parquet, CSV, NPY, Zarr or AnnData output."""

from lifestream_storage.writing.destination import check_output
from lifestream_storage.writing.table import write_table

__all__ = ["check_output", "write_table"]
