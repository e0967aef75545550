"""JSON Lines: one object on each line. A nested key `b` of `a` is the column `a.b`."""

from __future__ import annotations

import gzip
from collections.abc import Generator, Iterator
from contextlib import closing

import pyarrow as pa
import pyarrow.json

from lifestream_storage.errors import InputError
from lifestream_storage.reading.files import File
from lifestream_storage.reading.formats.arrow import ArrowSource
from lifestream_storage.reading.messages import cause, names, no_rows

_CHUNK_BYTES = 8 << 20


class JsonLinesSource(ArrowSource):
    """Each chunk has its own types, since a column of whole numbers may go on with fractions."""

    def __init__(self, location: str) -> None:
        self._file = File(location)
        with closing(self._chunks()) as chunks:
            first = next(chunks, None)
        if first is None:
            raise no_rows(location)
        self._schema = first.schema
        super().__init__(location, self._schema, self._batches)

    def _batches(self, columns: list[str], rows: int) -> Iterator[pa.RecordBatch]:
        for table in self._chunks():
            found = set(table.column_names)
            if late := sorted(found.difference(self._schema.names)):
                self.note(f"left out {names(late)}, which its first lines lack.")
            arrays = [
                table[name]
                if name in found and table[name].null_count < len(table)
                else pa.nulls(len(table), self._schema.field(name).type)
                for name in columns
            ]
            yield from pa.table(arrays, columns).to_batches()

    def _chunks(self) -> Generator[pa.Table, None, None]:
        label, line = self._file.label, 1
        with self._file.open(_CHUNK_BYTES) as raw:
            stream = gzip.GzipFile(fileobj=raw) if label.lower().endswith(".gz") else raw
            while data := stream.read(_CHUNK_BYTES) + stream.readline():
                try:
                    if data.strip():
                        yield _parse(data)
                except pa.ArrowInvalid as error:
                    raise InputError(
                        f"{label} is not JSON Lines from line {line:,} on ({cause(error)}). "
                        "Each line must be one whole object, and each key keep its type."
                    ) from None
                line += data.count(b"\n")


def _parse(data: bytes) -> pa.Table:
    def read(schema: pa.Schema | None) -> pa.Table:
        sizes = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
        types = pyarrow.json.ParseOptions(explicit_schema=schema)
        return pyarrow.json.read_json(pa.BufferReader(data), sizes, types)

    table = read(None)
    if (schema := pa.schema(map(_as_text, table.schema))) != table.schema:
        table = read(schema)
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    table.validate(full=True)  # The parser does not check that text is UTF-8.
    return table


def _as_text(column: pa.Field) -> pa.Field:
    """Undo the guess that text is a time, as it would rename a state like 2024-03-01."""
    if pa.types.is_struct(column.type):
        return column.with_type(pa.struct(list(map(_as_text, column.type))))
    return column.with_type(pa.string()) if pa.types.is_timestamp(column.type) else column
