"""The writer of .h5ad files. It is imported only when needed, since anndata is optional."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import pandas as pd
import pyarrow as pa
from anndata.io import write_elem

from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.reading.formats.anndata import CELL_NAMES
from lifestream_storage.reading.formats.arrow import kind_of, plain
from lifestream_storage.reading.messages import quote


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
