"""The transform step: files stream through a model, in bounded memory."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from lifestream.core.options import with_keywords
from lifestream.life.model import Projection
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.versions import load_model, resolve_number, stale_notes
from lifestream.pipeline.options import ParseOptions
from lifestream.pipeline.outputs.jobs import Job, Written, plan_jobs, run_jobs, write_output
from lifestream.pipeline.records.schema import roles_of
from lifestream.pipeline.streaming import block_size, has_spare_cores
from lifestream_storage.batch import Batch
from lifestream_storage.reading import Table, open_tables
from lifestream_storage.reading.opening import annotations_of
from lifestream_storage.roles import Roles


@dataclass(frozen=True)
class Transformed:
    model: int
    outputs: tuple[str, ...]
    rows: int
    columns: int
    """Of features, not counting those passed through."""
    dropped: int
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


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
    block_bytes, memory = block_size(context.compute)
    reading = vars(options) | {"carry": keep, "block_bytes": block_bytes}
    reading["read_ahead"] = has_spare_cores(context.compute, len(jobs))
    task = partial(_transform, roles, reading, projection, names)
    width = projection.weights[0].size
    rows, dropped, notes = run_jobs(context, "Transforming rows", task, jobs, memory, width)
    notes = stale_notes(catalogue, number) + notes
    outputs = tuple(path for path, _ in jobs)
    return Transformed(number, outputs, rows, len(names), dropped, tuple(notes))


def _transform(
    roles: Roles,
    options: dict[str, Any],
    projection: Projection,
    names: Sequence[str],
    job: Job,
) -> Written:
    path, files = job
    if path.lower().endswith(".h5ad"):
        options = options | {"carry": [*annotations_of(files), *options["carry"]]}

    def tables() -> Iterator[Table]:
        return (table for _, table in open_tables(files, roles, features_only=True, **options))

    def projected(table: Table, batch: Batch) -> Batch:
        return Batch(projection(batch.features), carried=batch.carried)

    firsts = (table.first_row() for table in tables()) if files[1:] else ()
    like = (Batch(projection(np.zeros_like(one.features)), carried=one.carried) for one in firsts)
    return write_output(path, names, tables(), projected, like)
