"""JSON Lines: one object on each line. A nested key `b` of `a` is the column `a.b`.

`json` parses them, as `pyarrow.json` refuses the NaN that Python writes and takes text for times.
"""

from __future__ import annotations

import gzip
import json
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any

import pyarrow as pa

from lifestream_storage.errors import InputError
from lifestream_storage.messages import decodable
from lifestream_storage.reading.files import File
from lifestream_storage.reading.formats.arrow import ArrowSource
from lifestream_storage.reading.messages import names, no_rows, quote

_CHUNK_BYTES = 8 << 20
_Rows = dict[int, dict[str, Any]]
"""Objects by the number of their line."""


class JsonLinesSource(ArrowSource):
    """Each chunk has its own types, since a column of whole numbers may go on with fractions."""

    def __init__(self, location: str) -> None:
        self._file = File(location)
        with closing(self._chunks()) as chunks:
            first = next(chunks, {})
        if not first:
            raise no_rows(location)
        self._types = {key: _type([row.get(key) for row in first.values()]) for key in _keys(first)}
        super().__init__(location, pa.schema(self._types), self._batches)

    def _batches(self, columns: list[str], size: int) -> Iterator[pa.RecordBatch]:
        for rows in self._chunks():
            if late := [key for key in _keys(rows) if key not in self._types]:
                self.note(f"left out {names(late)}, which its first lines lack.")
            yield pa.record_batch([self._column(rows, key) for key in columns], columns)

    def _column(self, rows: _Rows, key: str) -> pa.Array:
        present = {line: row[key] for line, row in rows.items() if row.get(key) is not None}
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(list(map(present.get, rows)), None if present else self._types[key])
        start, first = next(iter(present.items()))
        line = next((n for n, value in present.items() if _is_unlike(value, first)), start)
        raise InputError(
            f"{self._file.label}, line {line}: {quote(key)} holds {quote(str(present[line]))}, and "
            f"on line {start} {quote(str(first))}. Give all its values one type, with null for a "
            "missing one."
        )

    def _chunks(self) -> Generator[_Rows, None, None]:
        label, done = self._file.label, 0
        with self._file.open(_CHUNK_BYTES) as raw:
            stream = gzip.GzipFile(fileobj=raw) if label.lower().endswith(".gz") else raw
            while lines := stream.readlines(_CHUNK_BYTES):
                numbered = enumerate(lines, done + 1)
                if rows := {n: _parse(label, n, line) for n, line in numbered if line.strip()}:
                    yield rows
                done += len(lines)


def _parse(label: str, number: int, line: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(row := json.loads(line), dict):
            return dict(_flat(row))
    raise InputError(
        f"{label}, line {number}: {quote(decodable(line).strip())} is not one whole JSON object in "
        "UTF-8. If the file is still being written, run again when it is complete."
    )


def _flat(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _keys(rows: _Rows) -> list[str]:
    return list({key: None for row in rows.values() for key in row})


def _type(values: list[Any]) -> pa.DataType:
    """The type of most values, so that one odd value is reported as such."""
    numbers = sum(isinstance(value, int | float) for value in values)
    with suppress(pa.ArrowException, OverflowError):
        return pa.array(values).type
    return pa.float64() if 2 * numbers > len(values) else pa.string()


def _is_unlike(value: Any, other: Any) -> bool:
    with suppress(pa.ArrowException, OverflowError):
        pa.array([other, value])
        return False
    return True
