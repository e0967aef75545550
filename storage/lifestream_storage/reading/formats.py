"""Choosing the reader for a location or an object."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lifestream_storage.errors import InputError
from lifestream_storage.reading.arrays import ArraySource, from_xarray, wrap
from lifestream_storage.reading.files import File
from lifestream_storage.reading.frames import FrameSource
from lifestream_storage.reading.locations import FORMAT_NAMES, split_name
from lifestream_storage.reading.npy import open_npy, open_npz
from lifestream_storage.reading.parquet import ParquetSource
from lifestream_storage.reading.source import Source
from lifestream_storage.reading.text import TextSource


def open_location(location: str, decimal: str | None) -> Source:
    match split_name(location)[1]:
        case "parquet":
            return ParquetSource(File(location))
        case "text":
            return TextSource(File(location), decimal)
        case "npy":
            return open_npy(File(location))
        case "npz":
            return open_npz(File(location))
        case "zarr":
            from lifestream_storage.reading.zarrs import open_zarr

            return open_zarr(location)
    raise InputError(
        f"{location} is not of a known format. Export it as {FORMAT_NAMES}, or give it the "
        "suffix of the format that it has."
    )


def open_object(data: Any) -> Source:
    """Objects are known by what they offer, so that their libraries need not be imported."""
    offers = dir(type(data))
    if "coords" in offers:
        return from_xarray("The xarray object", data)
    if isinstance(data, Mapping):
        return ArraySource("The input", {str(name): wrap(array) for name, array in data.items()})
    if "to_frame" in offers:
        return FrameSource(data.to_frame("x0" if data.name is None else data.name))
    if "iloc" in offers:
        return FrameSource(data)
    return ArraySource.of("The array", wrap(data))
