"""Writing a stream of rows as one Parquet, CSV, NPY, Zarr or AnnData output."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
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

from lifestream_storage.backends import s3
from lifestream_storage.backends.urls import connect, is_http, is_url, objects
from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError, StoreError
from lifestream_storage.reading.formats.arrow import kind_of, plain
from lifestream_storage.reading.locations import normalise
from lifestream_storage.reading.messages import cause, quote
from lifestream_storage.scratch import scratch_folder

_MARKER = "lifestream_output"
"""The attribute by which a Zarr output may be told from data that must not be replaced."""
_CHUNK_BYTES = 4 << 20
_About = dict[str, str]


def check_output(path: str, *, carry: bool = False) -> None:
    """Refuse, before any work is done, an output that cannot or must not be written.

    Parameters
    ----------
    path
        A path or s3:// URL that ends in .parquet, .csv, .npy, .zarr or .h5ad.
    carry
        Whether columns are to be passed through, which only the table formats can hold.
    """
    location = normalise(path)
    suffix = Path(location).suffix.lower()
    if suffix not in _WRITERS:
        raise InputError(f"The output {path} must end in one of {', '.join(_WRITERS)}.")
    if suffix == ".h5ad" and not find_spec("anndata"):
        raise InputError(f'Writing {path} needs `pip install "lifestream[anndata]"`.')
    if carry and suffix in (".npy", ".zarr"):
        raise InputError(
            f"A {suffix} output holds only the features. Write .parquet or .csv to pass other "
            "columns through."
        )
    if is_http(location):
        raise InputError(f"{path} cannot be written to. Give a path or an s3:// URL.")
    if not is_url(location):
        target = Path(location)
        if not target.parent.is_dir():
            raise InputError(f"The folder {target.parent} does not exist. Create it first.")
        if not os.access(target.parent, os.W_OK):
            raise InputError(f"The folder {target.parent} is read-only. Choose another.")
        if target.is_dir() and suffix != ".zarr":
            raise InputError(f"{path} is a folder. Give the output another name.")
    if suffix == ".zarr" and not _may_replace_zarr(location):
        raise InputError(
            f"{path} exists and is not an earlier output of lifestream, so it will not be "
            "replaced. Give the output another name, or delete it yourself."
        )


def write_table(
    path: str,
    names: Sequence[str],
    batches: Iterable[Batch],
    like: Iterable[Batch] = (),
    about: Mapping[str, str] | None = None,
) -> int:
    """Write the batches' carried columns and features, and return the number of rows.

    An earlier output of the same name is replaced only once the new one is complete.

    Parameters
    ----------
    path
        As for `check_output`.
    names
        The features' names.
    batches
        The rows. Only one batch is held at a time.
    like
        A batch of each input, if their types may differ. The output's types then suit them all.
    about
        What to record in a Parquet file's metadata, or in a Zarr group's attributes.
    """
    check_output(path)
    location = normalise(path)
    rest = iter(batches)
    first = next(rest, Batch(np.empty((0, len(names)))))
    if first.carried is not None:
        check_output(path, carry=True)
        if clash := set(first.carried.column_names) & set(names):
            raise InputError(
                f"The column {quote(min(clash))} cannot be passed through, as the output has a "
                "feature of that name. Rename it in the input."
            )
    rows, (dtype, schema) = 0, _widest(chain([first], like))

    def counted() -> Iterator[Batch]:
        nonlocal rows
        for batch in chain([first], rest):
            rows += len(batch)
            try:
                carried = None if batch.carried is None else batch.carried.cast(schema)
            except pa.ArrowException as error:
                raise InputError(
                    f"A column that is passed through has another type in a later file "
                    f"({cause(error)}). Give each file its own output, with {{name}} in its name."
                ) from error
            yield Batch(batch.features.astype(dtype, casting="safe", copy=False), carried=carried)

    suffix = Path(location).suffix.lower()
    target = None if is_url(location) else Path(location).resolve()
    try:
        with scratch_folder(target and target.parent) as scratch:
            staged = scratch / "new"
            _WRITERS[suffix](staged, names, counted(), dict(about or {}))
            check_output(path)  # Something else may have taken the name meanwhile.
            if target:
                _move(staged, target)
            else:
                _upload(staged, location)
    except OSError as error:
        raise StoreError(f"{path} could not be written: {cause(error)}.") from error
    return rows


def _widest(batches: Iterable[Batch]) -> tuple[np.dtype[Any], pa.Schema | None]:
    """The types that hold the features and the carried columns of all these batches."""
    found = [(b.features.dtype, None if b.carried is None else b.carried.schema) for b in batches]
    schemas = [schema for _, schema in found if schema is not None]
    schema = schemas[0] if schemas else None
    # Types with no common one, such as numbers and text, may still cast to the first.
    for j, fields in enumerate(zip(*schemas, strict=True)):
        with suppress(pa.ArrowException):
            alone = [pa.schema([field]) for field in fields]
            widest = pa.unify_schemas(alone, promote_options="permissive")[0]
            schema = schema and schema.set(j, widest)
    return np.result_type(*{dtype for dtype, _ in found}), schema


def _move(staged: Path, target: Path) -> None:
    for file in [staged] if staged.is_file() else filter(Path.is_file, staged.rglob("*")):
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
    if not target.is_dir():
        staged.replace(target)
        return
    # A folder cannot be renamed over another. The old one goes with the staging folder.
    old = target.rename(staged.with_name("old"))
    try:
        staged.rename(target)
    except BaseException:
        old.rename(target)
        raise


def _upload(staged: Path, url: str) -> None:
    from obstore.exceptions import BaseError

    store, key = connect(url)
    try:
        if staged.is_file():
            # S3 takes at most 10,000 parts.
            store.put(key, staged, chunk_size=max(8 << 20, staged.stat().st_size // 9000))
            return
        # The array's metadata goes first and returns last, so that no reader meets old and new
        # chunks together. The group's stays throughout, so that a retry knows the output.
        array = f"{key}/features/zarr.json"
        files = {
            f"{key}/{f.relative_to(staged).as_posix()}": f for f in staged.rglob("*") if f.is_file()
        }
        earlier = {f"{key}/{one.key}" for one in objects(url)}
        for name in sorted(earlier - {f"{key}/zarr.json"}, key=lambda name: name != array):
            store.delete(name)
        for name in sorted(files, key=lambda name: (name == array, name.count("/"))):
            store.put(name, files[name])
    except (BaseError, ConnectionError, FileNotFoundError) as error:
        raise StoreError(f"{url} could not be written: {s3.explain(error)}") from None


def _may_replace_zarr(location: str) -> bool:
    try:
        if is_url(location):
            from obstore.exceptions import BaseError

            store, key = connect(location)
            try:
                if not any(objects(location)):
                    return True
                metadata = bytes(store.get(f"{key}/zarr.json").bytes())
            except (BaseError, ConnectionError) as error:
                raise StoreError(f"{location} cannot be reached: {s3.explain(error)}") from None
        else:
            folder = Path(location)
            if not folder.exists() or not any(folder.iterdir()):
                return True
            metadata = (folder / "zarr.json").read_bytes()
        return _MARKER in json.loads(metadata)["attributes"]
    except (OSError, ValueError, KeyError):
        return False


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
    group = zarr.create_group(path, attributes={_MARKER: 1, **about})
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
    from lifestream_storage.reading.formats.anndata import write_h5ad

    write_h5ad(path, names, batches, about)


_WRITERS: dict[str, Callable[[Path, Sequence[str], Iterator[Batch], _About], None]] = {
    ".parquet": _write_parquet,
    ".csv": _write_csv,
    ".npy": _write_npy,
    ".zarr": _write_zarr,
    ".h5ad": _write_h5ad,
}
