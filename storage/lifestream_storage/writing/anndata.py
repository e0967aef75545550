"""The writer of .h5ad files. It is imported only when needed, since anndata is optional."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import pandas as pd
import pyarrow as pa
from anndata.io import read_elem, write_elem

from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.reading.files import File
from lifestream_storage.reading.formats.arrow import kind_of, plain
from lifestream_storage.reading.messages import quote
from lifestream_storage.reading.source import CELL_NAMES


def write_h5ad(
    path: Path, names: Sequence[str], batches: Iterator[Batch], about: dict[str, str]
) -> None:
    """Write the features as `X`, a batch at a time, and the carried columns as `obs`."""
    with h5py.File(path, "w", locking=False) as file:
        carried, X = [], None
        for batch in batches:
            if X is None:
                shape, most = (0, len(names)), (None, len(names))
                X = file.create_dataset("X", shape, batch.features.dtype, maxshape=most)
            X.resize(len(X) + len(batch), axis=0)
            X[len(X) - len(batch) :] = batch.features
            carried += [] if batch.carried is None else [batch.carried]
        table = pa.concat_tables(carried) if carried else pa.table({})
        columns = {name: _annotation(name, table[name]) for name in table.column_names}
        cells = columns.pop(CELL_NAMES, range(len(file["X"])))
        obs = pd.DataFrame(columns, pd.Index(list(map(str, cells)), dtype=object))
        write_elem(file, "obs", obs)
        write_elem(file, "uns", about)
        write_elem(file, "var", pd.DataFrame(index=pd.Index(names, dtype=object)))
        for node, kind, version in ((file, "anndata", "0.1.0"), (file["X"], "array", "0.2.0")):
            node.attrs.update({"encoding-type": kind, "encoding-version": version})


def add_to_h5ad(
    path: Path,
    source: str,
    matrix: str | None,
    names: Sequence[str],
    batches: Iterator[Batch],
    about: dict[str, Any],
) -> tuple[int, str]:
    """Write a copy of the .h5ad `source` with the batches added. Gives the rows, and their place.

    Carried columns join `obs`, and so do the features unless they are a `matrix` of the source,
    aligned. That goes beside the original, in `layers` or `obsm`. All else is copied byte for byte.
    """
    with File(source).open() as given, path.open("wb") as copy:
        shutil.copyfileobj(given, copy)
    with h5py.File(path, "r+", locking=False) as file:
        obs, place = file["obs"], _place(file, matrix, len(names))
        cells, rows, carried = len(read_elem(obs[obs.attrs["_index"]])), 0, []
        if place and place in file:
            del file[place]
        for batch in batches:
            table = pa.table({}) if batch.carried is None else batch.carried
            columns = dict(zip(table.column_names, table.columns, strict=True))
            if place:
                X = file.require_dataset(place, (cells, len(names)), batch.features.dtype)
                X.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
                X[rows : rows + len(batch)] = batch.features
            else:
                columns |= dict(zip(names, map(pa.array, batch.features.T), strict=True))
            carried.append(pa.table(columns))
            rows += len(batch)
        if rows != cells:
            raise InputError(
                f"{cells - rows:,} rows of {source} were left out, so the result does not fit "
                "its AnnData. Write .parquet instead."
            )
        table, order = pa.concat_tables(carried), list(obs.attrs["column-order"])
        for name in table.column_names:
            key = name.replace("/", "_")  # which HDF5 would take for a group
            write_elem(obs, key, _annotation(name, table[name]))
            order += [key] * (key not in order)
        obs.attrs["column-order"] = order
        if place.startswith("obsm") and matrix in ("", "X"):
            about = about | {"aligned_columns": list(names)}
        for key, value in about.items():
            write_elem(_group(file, "uns"), key, value)
    group, _, key = place.partition("/")
    return rows, f"{group}[{key!r}]" if place else "obs"


def _place(file: h5py.File, matrix: str | None, width: int) -> str:
    """Where an aligned matrix goes. "" names columns that are no whole matrix of the file."""
    if matrix is None:
        return ""
    group, _, key = matrix.rpartition("/")
    is_layer = matrix == "X" or group == "layers" or (not group and f"layers/{key}" in file)
    var = file["var"]
    group = (
        "layers"
        if key and is_layer and width == len(read_elem(var[var.attrs["_index"]]))
        else "obsm"
    )
    _group(file, group)
    return f"{group}/{key or 'X'}_aligned"


def _group(file: h5py.File, name: str) -> h5py.Group:
    if name not in file:
        write_elem(file, name, {})
    return file[name]


def _annotation(name: str, values: pa.Array) -> Any:
    """A column in a type that AnnData can store. Text and times become categories."""
    values = plain(values)
    if pa.types.is_nested(values.type):
        raise InputError(
            f"The column {quote(name)} holds several values in each row, which obs cannot. "
            "Write .parquet instead."
        )
    if (kind := kind_of(values.type)[0]) == "bool" and values.null_count:
        return pd.array(values.to_pylist(), "boolean")
    if kind in ("number", "bool"):
        is_exact = pa.types.is_primitive(values.type) and not pa.types.is_null(values.type)
        return (values if is_exact else values.cast(pa.float64())).to_numpy(zero_copy_only=False)
    coded = values.cast(pa.large_string()).dictionary_encode()
    levels = pd.Index(coded.dictionary.to_pylist(), dtype=object)
    return pd.Categorical.from_codes(coded.indices.fill_null(-1).to_numpy(), levels)
