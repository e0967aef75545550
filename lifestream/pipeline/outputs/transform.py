"""The transform step: files stream through a model, in bounded memory."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from lifestream.core.options import with_keywords
from lifestream.life.model import Projection
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.versions import load_model, resolve_number
from lifestream.pipeline.options import ParseOptions
from lifestream.pipeline.outputs.writer import (
    Columns,
    Inputs,
    Written,
    plan_jobs,
    write,
)
from lifestream.pipeline.records.schema import roles_of
from lifestream.pipeline.streaming import block_size
from lifestream_storage.batch import Batch
from lifestream_storage.reading import Table


@dataclass(frozen=True)
class Transformed(Written):
    columns: int
    """Of features, not counting those passed through."""


@partial(with_keywords, kind=ParseOptions)
def transform(
    context: Context,
    *sources: str | os.PathLike[str],
    to: str | os.PathLike[str],
    output: Literal["features", "columns"] = "features",
    keep: Sequence[str] = (),
    model: int | None = None,
    options: ParseOptions,
) -> Transformed:
    """Write the kept features of the rows in these files, in their order.

    Parameters
    ----------
    sources
        Files, folders, globs and URLs. They need the store's feature columns, and no others.
    to
        A .parquet, .csv, .npy, .zarr, or .h5ad, which keeps an AnnData input's `obs`. If it holds
        `{name}`, each file is written to its own output, with its name in that place, in parallel.
    output
        "columns" gives the input's own columns, with the dependence removed.
    keep
        Columns to pass through, such as an identifier or the target.
    model
        A version. By default the current one.
    {options}

    Returns
    -------
    Transformed
    """
    catalogue = context.repository.read()
    number, roles = resolve_number(catalogue, model), roles_of(catalogue)
    fitted = load_model(context.repository, catalogue, number)
    projection = fitted.projection(output)
    names = (
        [f"life{i}" for i in range(fitted.width)]
        if output == "features"
        else fitted.encoder.names(roles.features or ())
    )
    keep = [keep] if isinstance(keep, str) else list(keep)
    jobs = plan_jobs(context, sources, to, bool(keep))
    inputs = Inputs(roles, options, keep, *block_size(context.compute), features_only=True)
    convert, width = partial(_projected, projection, names), projection.weights[0].size
    written = write(context, catalogue, number, inputs, jobs, convert, width)
    return Transformed(**vars(written), columns=len(names))


def _projected(
    projection: Projection, names: Sequence[str], table: Table, batch: Batch, suffix: str
) -> Columns:
    return Columns(names, projection(batch.features))
