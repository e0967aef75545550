"""Choosing the reader for a table in memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from lifestream_storage.reading.exclusions import is_skipped
from lifestream_storage.reading.formats.arrays import ArraySource, from_xarray, wrap
from lifestream_storage.reading.formats.arrow import ArrowSource
from lifestream_storage.reading.formats.frames import FrameSource
from lifestream_storage.reading.source import Source


def open_object(data: Any) -> Source:
    """Recognise the object by its attributes, so that its library need not be imported."""
    offers = dir(type(data))
    if "obs_names" in offers:
        from lifestream_storage.reading.formats.anndata import from_anndata

        return from_anndata(data)
    if "coords" in offers:
        return from_xarray("The xarray object", data)
    if isinstance(data, Mapping):
        arrays = {str(name): wrap(data[name]) for name in data if not is_skipped(str(name))}
        return ArraySource("The input", arrays)
    if "to_frame" in offers:
        return open_object(data.to_frame("x0" if data.name in (None, "") else data.name))
    if "iloc" in offers:
        return FrameSource(data)
    if "collect" in offers and "collect_schema" in offers:  # a lazy Polars frame
        return open_object(data.collect())
    if "__arrow_c_stream__" in offers and not isinstance(data, pa.ChunkedArray):
        return ArrowSource.of("The data frame", pa.table(data))
    return ArraySource.of("The array", wrap(data))
