"""Zarr arrays and groups."""

from __future__ import annotations

import asyncio
import math
from functools import partial
from itertools import islice
from typing import Any
from urllib.parse import quote as quote_url

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype, default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import MemoryStore, ObjectStore, StorePath

from lifestream_storage.backends import web
from lifestream_storage.backends.urls import connect, is_http, is_url
from lifestream_storage.errors import InputError
from lifestream_storage.reading.formats import FORMATS
from lifestream_storage.reading.formats.arrays import ArraySource, from_xarray, wrap
from lifestream_storage.reading.messages import quote
from lifestream_storage.reading.source import Source, is_skipped


class _WebStore(MemoryStore):
    """Keys under a URL. None can be listed, so a group needs consolidated metadata."""

    def __init__(self, url: str) -> None:
        super().__init__(read_only=True)
        self._url = url

    async def exists(self, key: str) -> bool:
        return await self.get(key, byte_range=RangeByteRequest(0, 1)) is not None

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


def open_node(location: str) -> tuple[Any, Any]:
    """The array or group, and its store. One that holds pickles anywhere is refused."""
    store: Any = location
    if is_http(location):
        store = _WebStore(location)
    elif is_url(location):
        remote, path = connect(location)
        store = StorePath(ObjectStore(remote, read_only=True), path)
    try:
        node: Any = zarr.open(store, mode="r")
        members = node.members(None) if _is_anndata(node) else _arrays(node).items()
    except ValueError as error:
        _refuse_pickles(location, str(error))  # Zarr itself declines most uses of that codec.
        raise
    for _, array in members:
        if isinstance(array, zarr.Array):
            _refuse_pickles(location, repr((array.filters, array.compressors, array.serializer)))
    return node, store


def _is_anndata(node: Any) -> bool:
    return node.attrs.get("encoding-type") == "anndata"


def _arrays(node: Any) -> dict[str, Any]:
    """A group's own `arrays` would parse the metadata of the skipped ones too."""
    if isinstance(node, zarr.Array):
        return {"": node}

    async def listed() -> list[str]:
        return [name async for name in node.store.list_dir(node.path)]

    consolidated = node.metadata.consolidated_metadata
    names = sorted(consolidated.metadata if consolidated else sync(listed()))
    names = [name for name in names if not name.startswith(".z") and name != "zarr.json"]
    members = {name: node.get(name) for name in names if not is_skipped(name)}
    return {name: one for name, one in members.items() if isinstance(one, zarr.Array)}


def open_zarr(location: str) -> Source:
    node, store = open_node(location)
    if _is_anndata(node):
        return FORMATS["AnnData"].open(location)
    arrays = _arrays(node)
    source = _as_table(location, store, node, arrays)
    for field in source.fields:
        if (array := arrays.get(field.name, arrays.get(""))) is not None:
            source.checks[field.name] = partial(check_chunks, source, field.name, array)
    return source


def check_chunks(source: ArraySource, name: str, array: Any) -> None:
    """Zarr reads an absent chunk as the fill value, and leaves out chunks that hold only that.

    So an absent chunk may be lost or meant. It is lost if the same columns elsewhere hold
    measurements, of which none equals the fill value.
    """
    stored = sync(_stored_chunks(array))
    if stored.all():
        return
    absent = np.argwhere(~stored)
    fill, chunks = array.fill_value, np.array(array.chunks)
    for columns in np.unique(absent[:, 1:], axis=0) if array.dtype.kind == "f" else ():
        column = stored[(slice(None), *columns)]
        if column.any() and fill is not None and np.isfinite(fill):
            corner = chunks * [column.argmax(), *columns]
            values = array[tuple(map(slice, corner.tolist(), (corner + chunks).tolist()))]
            if not (values == fill).any() and (values % 1).any():
                raise InputError(
                    f"{source.label}: the chunk of {quote(name)} from row "
                    f"{column.argmin() * chunks[0] + 1:,} is not stored. If the array is "
                    f"unfinished or damaged, copy it again. If it does hold only {fill} there, "
                    "write it with write_empty_chunks=True."
                )
    source.note(
        f"{len(absent):,} chunks of {quote(name)}, the first from row "
        f"{absent[0, 0] * chunks[0] + 1:,}, are not stored, and read as {fill}. That is right if "
        "they held only that value; otherwise the array is unfinished or damaged."
    )


async def _stored_chunks(array: Any) -> NDArray[np.bool_]:
    """Which chunks exist. In a shard's index, an absent one has the largest offset."""
    inner = tuple(np.array(array.shards or array.chunks) // array.chunks)
    grid = [-(-length // size) for length, size in zip(array.shape, array.chunks, strict=True)]
    stored = np.zeros(grid, bool)

    async def look_up(place: tuple[int, ...]) -> None:
        path = array.store_path / array.metadata.encode_chunk_key(place)
        region = stored[tuple(slice(i * n, (i + 1) * n) for i, n in zip(place, inner, strict=True))]
        if not array.shards:
            region[...] = await path.exists()
            return
        codec = array.metadata.codecs[0]
        size = 16 * math.prod(inner) + 4 * (len(codec.index_codecs) - 1)  # with its checksum
        at_end = getattr(codec.index_location, "value", codec.index_location) == "end"
        part = SuffixByteRequest(size) if at_end else RangeByteRequest(0, size)
        if (index := await path.get(byte_range=part)) is not None:
            offsets = np.frombuffer(index.to_bytes(), "<u8", 2 * math.prod(inner))[::2]
            region[...] = (offsets != 2**64 - 1).reshape(inner)[tuple(map(slice, region.shape))]

    places = np.ndindex(*(-(-count // n) for count, n in zip(grid, inner, strict=True)))
    while some := list(islice(places, 32)):
        await asyncio.gather(*map(look_up, some))
    return stored


def _as_table(location: str, store: Any, node: Any, arrays: dict[str, Any]) -> ArraySource:
    if isinstance(node, zarr.Array):
        return ArraySource.of(location, wrap(node))
    if arrays and all(map(_has_dimensions, arrays.values())):
        import xarray

        # xarray wrote it, so times, scale factors and missing values need its decoding.
        consolidated = node.metadata.consolidated_metadata is not None
        skipped = [name for name in node.array_keys() if name not in arrays]
        dataset = xarray.open_zarr(
            store, chunks=None, consolidated=consolidated, drop_variables=skipped
        )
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
