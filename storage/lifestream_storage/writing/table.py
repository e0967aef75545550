"""Writing batches, which may come from several inputs, as one table with one set of types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.reading.locations import normalise
from lifestream_storage.reading.messages import cause, quote
from lifestream_storage.writing.destination import check_output, staging
from lifestream_storage.writing.formats import WRITERS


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
        The rows. Only a batch or two are held at a time.
    like
        A batch of each input, if their types may differ. The output's types then suit them all.
    about
        What to record in a Parquet file's metadata, or in a Zarr group's attributes.
    """
    check_output(path)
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

    with staging(path) as staged:
        WRITERS[Path(normalise(path)).suffix.lower()](staged, names, counted(), dict(about or {}))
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
