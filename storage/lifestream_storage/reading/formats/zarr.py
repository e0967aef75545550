"""Zarr arrays and groups."""

from __future__ import annotations

import asyncio
from typing import Any
from urllib.parse import quote as quote_url

import zarr
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype
from zarr.storage import MemoryStore, ObjectStore, StorePath

from lifestream_storage.backends import web
from lifestream_storage.backends.urls import connect, is_http, is_url
from lifestream_storage.errors import InputError
from lifestream_storage.reading.formats.arrays import ArraySource, from_xarray, wrap
from lifestream_storage.reading.messages import quote


class _WebStore(MemoryStore):
    """Keys under a URL. None can be listed, so a group needs consolidated metadata."""

    def __init__(self, url: str) -> None:
        super().__init__(read_only=True)
        self._url = url

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: Any = None
    ) -> Buffer | None:
        start = -getattr(byte_range, "suffix", 0) or getattr(byte_range, "offset", 0)
        span = getattr(byte_range, "start", start), getattr(byte_range, "end", None)
        try:
            data = await asyncio.to_thread(web.read, f"{self._url}/{quote_url(key)}", *span)
        except FileNotFoundError:
            return None
        return (prototype or default_buffer_prototype()).buffer.from_bytes(data)


def open_zarr(location: str) -> ArraySource:
    store: Any = location
    if is_http(location):
        store = _WebStore(location)
    elif is_url(location):
        remote, path = connect(location)
        store = StorePath(ObjectStore(remote, read_only=True), path)
    try:
        node = zarr.open(store, mode="r")
        arrays = {"": node} if isinstance(node, zarr.Array) else dict(sorted(node.arrays()))
    except ValueError as error:
        _refuse_pickles(location, str(error))  # Zarr itself declines most uses of that codec.
        raise
    for array in arrays.values():
        _refuse_pickles(location, repr((array.filters, array.compressors, array.serializer)))
    source = _as_table(location, store, node, arrays)
    if not is_http(location):  # A web server cannot list the chunks.
        for name, array in arrays.items():
            if array.ndim > 1 and array.nchunks_initialized < array.nchunks:
                source.note(
                    f"some chunks of {quote(name or 'x')} are not stored, and read as "
                    f"{array.fill_value}. That is right for sparse data; otherwise the array is "
                    "unfinished or damaged, so copy it again."
                )
    return source


def _as_table(location: str, store: Any, node: Any, arrays: dict[str, Any]) -> ArraySource:
    if isinstance(node, zarr.Array):
        return ArraySource.of(location, wrap(node))
    if arrays and all(map(_has_dimensions, arrays.values())):
        import xarray

        # xarray wrote it, so times, scale factors and missing values need its decoding.
        consolidated = node.metadata.consolidated_metadata is not None
        dataset = xarray.open_zarr(store, chunks=None, consolidated=consolidated)
        return from_xarray(location, dataset[sorted(dataset.data_vars, key=str)])
    return ArraySource(location, {name: wrap(array) for name, array in arrays.items()})


def _has_dimensions(array: Any) -> bool:
    named = getattr(array.metadata, "dimension_names", None) or "_ARRAY_DIMENSIONS" in array.attrs
    return bool(named) or not array.shape


def _refuse_pickles(location: str, codecs: str) -> None:
    if "'pickle'" in codecs or "Pickle(" in codecs:
        raise InputError(
            f"{location} holds pickled Python objects, which are never loaded as they can run "
            "code. Save it again as plain numbers or text."
        )
