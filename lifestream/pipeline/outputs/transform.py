"""The transform step: files stream through a model, in bounded memory."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from lifestream.core.model import Projection
from lifestream.core.options import with_keywords
from lifestream.core.wording import listed
from lifestream.pipeline.context import Context
from lifestream.pipeline.guard import require_free
from lifestream.pipeline.ingest.staging import block_size, ticked
from lifestream.pipeline.models.versions import load_model, resolve_number
from lifestream.pipeline.options import (
    ParseOptions,
)
from lifestream.pipeline.records.schema import roles_of
from lifestream.pipeline.records.tables import MODELS
from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.format.repository import Repository
from lifestream_storage.reading import expand, open_tables
from lifestream_storage.reading.locations import annotations_of, normalise, split_name
from lifestream_storage.roles import Roles
from lifestream_storage.writing import check_output, write_table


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
    jobs = _jobs(
        context.repository,
        expand([os.fspath(source) for source in sources]),
        os.fspath(to),
        bool(keep),
    )

    folders = [path.rpartition(os.sep)[0] for path, _ in jobs]
    context.compute.require_paths([*(file for _, files in jobs for file in files), *folders])
    block_bytes, memory = block_size(context.compute)
    reading = vars(options) | {"carry": keep, "block_bytes": block_bytes}
    task = partial(_transform, roles, reading, projection, names)
    with context.compute.progress("Transforming rows", None) as advance:
        written = context.compute.map(task, jobs, need=memory, advance=advance, size=lambda job: 0)
    rows, dropped, notes = zip(*written, strict=True)
    stale = [
        f"Model {number} learned from {what}. Fit again to be rid of it."
        for what in catalogue[MODELS][number].stale
    ]
    return Transformed(
        number,
        tuple(path for path, _ in jobs),
        sum(rows),
        len(names),
        sum(dropped),
        (*stale, *(note for some in notes for note in some)),
    )


def _jobs(
    repository: Repository, files: list[str], to: str, carry: bool
) -> list[tuple[str, list[str]]]:
    """Each output with its inputs."""
    if not files:
        raise InputError("Name at least one file to transform.")
    jobs: dict[str, list[str]] = {}
    for file in files:
        jobs.setdefault(normalise(to.replace("{name}", split_name(file)[0])), []).append(file)
    require_free(repository, jobs, files)
    for path, own in jobs.items():
        if "{name}" in to and len(own) > 1:
            raise InputError(f"{listed(own)} have one name, so their outputs would collide.")
        check_output(path, carry=carry)
    return list(jobs.items())


def _transform(
    roles: Roles,
    options: dict[str, Any],
    projection: Projection,
    names: Sequence[str],
    job: tuple[str, list[str]],
) -> tuple[int, int, list[str]]:
    path, files = job
    if path.lower().endswith(".h5ad"):
        options = options | {"carry": [*annotations_of(files), *options["carry"]]}
    dropped, notes = 0, []

    def batches() -> Iterator[Batch]:
        nonlocal dropped
        for _, table in open_tables(files, roles, features_only=True, **options):
            for batch in ticked(table):
                yield Batch(projection(batch.features), carried=batch.carried)
            dropped += table.dropped
            notes.extend(table.notes)

    def first_rows() -> Iterator[Batch]:
        for _, table in open_tables(files, roles, features_only=True, **options):
            batch = table.first_row()
            yield Batch(projection(np.zeros_like(batch.features)), carried=batch.carried)

    return write_table(path, names, batches(), first_rows() if files[1:] else ()), dropped, notes
