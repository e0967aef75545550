"""The writer of each output format. Each takes at least one batch, and holds few at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.reading.formats.arrow import kind_of, plain
from lifestream_storage.reading.messages import quote

MARKER = "lifestream_output"
"""The attribute by which a Zarr output may be told from data that must not be replaced."""
_CHUNK_BYTES = 4 << 20
_About = dict[str, str]


def _tables(names: Sequence[str], batches: Iterator[Batch]) -> Iterator[pa.Table]:
    schema = None
    for batch in batches:
        carried = pa.table({}) if batch.carried is None else batch.carried
        if schema is None:
            # A gap is NaN. Columns that cannot be null are encoded in half the time.
            number = pa.from_numpy_dtype(batch.features.dtype)
            fields = [pa.field(name, number, nullable=False) for name in names]
            schema = pa.schema(
                [*map(pa.field, carried.column_names, carried.schema.types), *fields]
            )
        yield pa.table([*carried.columns, *_columns(batch.features)], schema=schema)


def _columns(rows: NDArray[Any]) -> NDArray[Any]:
    """The transpose, copied in strips that stay in the cache."""
    columns = np.empty(rows.shape[::-1], rows.dtype)
    for start in range(0, len(rows), 128):
        columns[:, start : start + 128] = rows[start : start + 128].T
    return columns


def _write_parquet(
    path: Path, names: Sequence[str], batches: Iterator[Batch], about: _About
) -> None:
    tables = _tables(names, batches)
    first = next(tables)
    carried = first.column_names[: first.num_columns - len(names)]
    options = {"use_dictionary": carried, "write_statistics": carried}
    with (
        pa.OSFile(os.fsencode(path), "wb") as file,
        pq.ParquetWriter(file, first.schema.with_metadata(about), **options) as writer,
        ThreadPoolExecutor(1) as thread,  # it encodes one table while the next is made
    ):
        writing = thread.submit(writer.write_table, first)
        for table in tables:
            writing.result()
            writing = thread.submit(writer.write_table, table)
        writing.result()


def _write_csv(path: Path, names: Sequence[str], batches: Iterator[Batch], about: _About) -> None:
    with path.open("wb") as file:
        for i, table in enumerate(_tables(names, batches)):
            columns = [_cells(name, table[name]) for name in table.column_names]
            header = _inert(pa.array(table.column_names)).to_pylist()
            options = pyarrow.csv.WriteOptions(include_header=i == 0)
            pyarrow.csv.write_csv(pa.table(columns, header), file, options)


def _cells(name: str, values: pa.ChunkedArray) -> pa.Array:
    values = plain(values)
    if pa.types.is_nested(values.type):
        raise InputError(
            f"The column {quote(name)} holds several values in each row, which CSV cannot. "
            "Write .parquet instead."
        )
    is_bytes = pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type)
    if is_bytes or kind_of(values.type)[0] == "text":
        return _inert(values.cast(pa.string()))
    return values


def _inert(texts: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    formula = pc.and_not(
        pc.match_substring_regex(texts, r"^\s*[=+\-@]"),
        pc.match_substring_regex(texts, r"^[+-][0-9.,]*[0-9]([eE][+-]?[0-9]+)?$"),
    )
    return pc.if_else(formula, pc.binary_join_element_wise("'", texts, ""), texts)


def _write_npy(path: Path, names: Sequence[str], batches: Iterator[Batch], about: _About) -> None:
    first = next(batches)
    header = npy_format.header_data_from_array_1_0(np.empty((0, len(names)), first.features.dtype))
    rows = 0
    with path.open("wb") as file:
        # NumPy pads the header so that the number of rows can grow in place.
        npy_format.write_array_header_1_0(file, header)
        for batch in chain([first], batches):
            file.write(batch.features.tobytes())
            rows += len(batch)
        file.seek(0)
        npy_format.write_array_header_1_0(file, {**header, "shape": (rows, len(names))})


def _write_zarr(path: Path, names: Sequence[str], batches: Iterator[Batch], about: _About) -> None:
    import zarr

    first = next(batches)
    group = zarr.create_group(path, attributes={MARKER: 1, **about})
    labels = group.create_array("feature", shape=len(names), dtype=str, dimension_names=["feature"])
    labels[:] = np.array(names, dtype=object)
    row_bytes = len(names) * first.features.itemsize
    array: Any = group.create_array(
        "features",
        shape=(0, len(names)),
        dtype=first.features.dtype,
        chunks=(max(1, _CHUNK_BYTES // row_bytes), len(names)),
        dimension_names=["row", "feature"],
        fill_value=np.nan,  # A lost chunk then reads as missing, not as zeros.
    )
    for batch in chain([first], batches):
        array.append(batch.features)


def _write_h5ad(path: Path, names: Sequence[str], batches: Iterator[Batch], about: _About) -> None:
    from lifestream_storage.writing.anndata import write_h5ad

    write_h5ad(path, names, batches, about)


WRITERS: dict[str, Callable[[Path, Sequence[str], Iterator[Batch], _About], None]] = {
    ".parquet": _write_parquet,
    ".csv": _write_csv,
    ".npy": _write_npy,
    ".zarr": _write_zarr,
    ".h5ad": _write_h5ad,
}
