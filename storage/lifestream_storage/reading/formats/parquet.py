"""Parquet files, streamed in memory that does not grow with their row groups."""

from __future__ import annotations

import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from lifestream_storage.reading.files import File
from lifestream_storage.reading.formats.arrow import (
    ArrowBlock,
    describe,
    is_list,
    list_width,
    plain,
    plain_type,
)
from lifestream_storage.reading.source import Block, Field, Source

# An open column holds a page as read, that page decompressed, and its dictionary. Writers cap
# each at about 1 MiB, however few rows are asked for.
_PAGE_BYTES = 1 << 20
_BUFFERS_PER_COLUMN = 3
_OPEN_COLUMNS_BYTES = 110 << 20
_HELD_BYTES = 128 << 20
_COLUMNS_PER_PASS = 4  # Few enough that their pages stay in the cache.


class ParquetSource(Source):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._file = File(location)
        self._metadata = None
        with self._open() as parquet:
            self._metadata = parquet.metadata
            schema = parquet.schema_arrow
            indexes = (schema.pandas_metadata or {}).get("index_columns", [])
            self.fields = []
            for position, column in enumerate(schema):
                width = _width(parquet, column) if is_list(column.type) else None
                is_index = column.name in indexes
                self.fields.append(describe(column.name, position, column.type, width, is_index))

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        path = self._file.path
        with pa.OSFile(str(path)) if path else self._file.open(buffer_size=1 << 12) as stream:
            yield pq.ParquetFile(
                stream,
                metadata=self._metadata,
                buffer_size=1 << 16 if path else _PAGE_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )

    def blocks(self, fields: Sequence[Field], rows: int) -> Generator[Block, None, None]:
        start = 0
        with self._open() as parquet:
            metadata = parquet.metadata
            groups = range(metadata.num_row_groups)
            largest = max((metadata.row_group(g).total_byte_size for g in groups), default=0)
            pages = min(largest, len(fields) * _PAGE_BYTES)
            if _BUFFERS_PER_COLUMN * pages > _OPEN_COLUMNS_BYTES:
                batches = _read_in_passes(parquet, fields, rows)
            else:
                batches = _read(parquet, groups, fields, rows)
            for columns in batches:
                block = ArrowBlock(self.label, start, dict(zip(fields, columns, strict=True)))
                start += block.rows
                yield block


def _width(parquet: pq.ParquetFile, column: pa.Field) -> int | None:
    if isinstance(type_ := plain_type(column.type), pa.FixedSizeListType):
        return type_.list_size or None
    for batch in parquet.iter_batches(64, columns=[column.name], use_threads=False):
        if width := list_width(batch.column(0)):
            return width
    return None


def _read(
    parquet: pq.ParquetFile, groups: Sequence[int], fields: Sequence[Field], rows: int
) -> Iterator[list[pa.Array]]:
    names = [field.name for field in fields]
    for batch in parquet.iter_batches(rows, groups, names, use_threads=False):
        if batch.num_rows:
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            yield [columns[name] for name in names]


def _read_in_passes(
    parquet: pq.ParquetFile, fields: Sequence[Field], rows: int
) -> Iterator[list[pa.Array]]:
    """Decode each row group a few columns at a time, and put its rows together again."""
    with tempfile.TemporaryFile(prefix="lifestream-") as file:
        for group in range(parquet.num_row_groups):
            # Holding a small part of a vast group would cost the memory and save little.
            is_vast = parquet.metadata.row_group(group).total_byte_size > 3 * _HELD_BYTES
            room = 0 if is_vast else _HELD_BYTES
            file.seek(0)
            passes: list[deque[Callable[[], list[pa.Array]]]] = []
            for first in range(0, len(fields), _COLUMNS_PER_PASS):
                passes.append(deque())
                some = fields[first : first + _COLUMNS_PER_PASS]
                for part in _read(parquet, [group], some, rows):
                    room -= sum(column.get_total_buffer_size() for column in part)
                    passes[-1].append(part.copy if room >= 0 else _spill(file, part))
            while passes[0]:
                yield [column for parts in passes for column in parts.popleft()()]


def _spill(file: IO[bytes], columns: list[pa.Array]) -> Callable[[], list[pa.Array]]:
    """Append columns to a file, and return the function that reads them back."""
    batch = pa.record_batch(list(map(plain, columns)), [""] * len(columns))
    schema, offset, size = batch.schema, file.tell(), file.write(batch.serialize())

    def read_back() -> list[pa.Array]:
        file.seek(offset)
        return pa.ipc.read_record_batch(pa.py_buffer(file.read(size)), schema).columns

    return read_back
