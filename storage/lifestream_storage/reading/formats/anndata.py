"""AnnData. `X` holds the features, and `obs`, the layers and `obsm` are used only when named."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
from anndata.io import read_elem, sparse_dataset, write_elem
from anndata.utils import make_index_unique
from numpy.typing import NDArray

from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.reading.exclusions import is_skipped
from lifestream_storage.reading.files import File
from lifestream_storage.reading.formats.arrays import Array, ArraySource, wrap
from lifestream_storage.reading.formats.arrow import kind_of, plain
from lifestream_storage.reading.formats.zarr import check_chunks, open_node
from lifestream_storage.reading.messages import quote

CELL_NAMES = "obs_names"


def open_anndata(location: str) -> ArraySource:
    if location.lower().endswith(".zarr"):
        root = open_node(location)[0]
    else:
        file = File(location)
        root = h5py.File(file.path or file.open(), locking=False)
    matrices = {"X": root["X"]} if "X" in root else {}
    for group in filter(root.__contains__, ("layers", "obsm")):
        matrices |= {f"{group}/{key}": root[group][key] for key in sorted(root[group])}
    obs, var = read_elem(root["obs"]), root["var"]
    arrays = {
        path: _stored(matrix)
        for path, matrix in matrices.items()
        if not is_skipped(path.split("/")[-1])
    }
    source, paths = _source(location, obs, read_elem(var[var.attrs["_index"]]), arrays)
    if not isinstance(root, h5py.File):
        for name, path in paths.items():
            own = matrices[path]
            if hasattr(own, "shape") or "data" in own:
                values = own if hasattr(own, "shape") else own["data"]
                source.checks[name] = partial(check_chunks, source, name, values)
    return source


def from_anndata(data: Any) -> ArraySource:
    """An AnnData object, in memory or backed by a file."""
    matrices = {} if data.X is None else {"X": data.X}
    for group in ("layers", "obsm"):
        matrices |= {f"{group}/{key}": m for key, m in getattr(data, group).items() if key}
    arrays = {path: _by_rows(matrix) for path, matrix in matrices.items()}
    return _source("The AnnData", data.obs, data.var_names, arrays)[0]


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


def _source(
    label: str, obs: pd.DataFrame, genes: Any, matrices: Mapping[str, Array | None]
) -> tuple[ArraySource, dict[str, str]]:
    """The table, and the path of each matrix by its name: its key, unless that is taken."""
    given = pd.Index(list(genes), dtype=object).map(str)
    genes = tuple(make_index_unique(given))
    arrays: dict[str, Array] = {}
    paths, taken = {}, set(genes)
    columns = {f"obs/{key}": wrap(obs[key]) for key in obs} | {
        CELL_NAMES: wrap(obs.index.to_series())
    }
    for path, array in {"X": None, **columns, **matrices}.items():
        if array is not None:
            key = path.split("/", 1)[-1]
            name = path if key in taken or key in arrays else key
            arrays[name] = array
            if path in matrices:
                paths[name] = path
    source = ArraySource(label, arrays, indexes=set(arrays) - {"X"})
    for i, field in enumerate(source.fields):
        if field.name in paths and not paths[field.name].startswith("obsm/"):
            own = genes if field.name == "X" else tuple(f"{field.name}:{gene}" for gene in genes)
            source.fields[i] = replace(field, elements=own)
    if not given.is_unique:
        source.note("some genes share a name, so the later ones were given -1, -2 and so on.")
    return source, paths


def _stored(element: Any) -> Array | None:
    """A matrix on disk, of which nothing is read until it is used."""
    if element.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix"):
        return _by_rows(sparse_dataset(element))
    if element.attrs.get("encoding-type") == "dataframe":
        return wrap(read_elem(element))
    return wrap(element) if hasattr(element, "shape") else None


def _by_rows(matrix: Any) -> Array:
    if getattr(matrix, "format", None) == "csr" and hasattr(matrix, "group"):
        return Array(matrix.shape, np.dtype(matrix.dtype), partial(_csr_slices, matrix))
    if getattr(matrix, "format", None) != "csc":
        return wrap(matrix)
    # Rows cannot be cut from it without reading it all, so it is held in memory, still sparse.
    load: Callable[[], Any] = getattr(matrix, "to_memory", lambda: matrix)
    whole = cache(lambda: wrap(load()))

    def slices(rows: int) -> Iterator[NDArray[Any]]:
        return whole().slices(rows)

    return Array(matrix.shape, np.dtype(matrix.dtype), slices)


def _csr_slices(matrix: Any, rows: int) -> Iterator[NDArray[Any]]:
    """Dense rows of a CSR matrix on disk. anndata's own slicing breaks with newer SciPy."""
    data, indices, offsets = (
        matrix.group["data"],
        matrix.group["indices"],
        matrix.group["indptr"][:],
    )
    for first in range(0, matrix.shape[0], rows):
        edges = offsets[first : first + rows + 1]
        out = np.zeros((len(edges) - 1, matrix.shape[1]), matrix.dtype)
        stored = slice(int(edges[0]), int(edges[-1]))
        starts = np.repeat(np.arange(len(out)) * out.shape[1], np.diff(edges))
        np.add.at(out.reshape(-1), starts + indices[stored], data[stored])
        yield out
