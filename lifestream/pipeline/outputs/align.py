"""The align step: files stream through the map that takes each of their states onto the pool."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lifestream.adapt.aligning.alignment import Alignment, refusal_notes
from lifestream.adapt.aligning.state_map import StateMap
from lifestream.core.arrays import Array, Rows
from lifestream.core.options import with_keywords
from lifestream.core.states import Summary, pooled
from lifestream.core.wording import listed, natural
from lifestream.heldout.rows import rows_of
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.versions import resolve_number
from lifestream.pipeline.outputs import by_state
from lifestream.pipeline.outputs.jobs import plan_jobs
from lifestream.pipeline.outputs.options import AlignOptions
from lifestream.pipeline.outputs.pool import ModelAlignment
from lifestream.pipeline.outputs.state_summaries import per_state
from lifestream.pipeline.records.schema import columns_of
from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.format import codec
from lifestream_storage.reading import Table


@dataclass(frozen=True)
class Aligned:
    model: int
    outputs: tuple[str, ...]
    rows: int
    dropped: int
    summary: str
    """What is matched, within what, and onto what."""
    states: tuple[str, ...]
    refused: tuple[str, ...]
    """The states that were left as they are."""
    moved: dict[str, tuple[str, float]]
    """For each state, the column whose mean is moved most, and by how many standard deviations of
    the learning rows. It is empty for rows that are aligned along principal axes."""
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return codec.to_json(self)


@partial(with_keywords, kind=AlignOptions)
def align(
    context: Context,
    *sources: str | os.PathLike[str],
    to: str | os.PathLike[str],
    model: int | None = None,
    options: AlignOptions,
) -> Aligned:
    """Write the rows of these files with each state moved onto the pool of a model's states.

    A state that the model learned from has one map, whichever of its rows are given. Any other is
    aligned from its rows in all the files.

    Parameters
    ----------
    sources
        Files, folders, globs and URLs.
    to
        A .parquet, .csv, .npy, .zarr or .h5ad. If it holds `{name}`, each file is written to its
        own output, with its name in that place, in parallel.
    model
        A version, which must not be stale. By default the current one.
    {options}

    Returns
    -------
    Aligned
    """
    catalogue = context.repository.read()
    number = resolve_number(catalogue, model)
    jobs = plan_jobs(context, sources, to, bool(options.keep))
    inputs = by_state.Inputs.of(context, catalogue, options, stateless=False)
    pool = context.repository.retrying(lambda: ModelAlignment.of(context, number, options))
    files, learned = [file for _, own in jobs for file in own], pool.states.rows
    found, odd = per_state(
        context,
        inputs,
        files,
        pool.model,
        partial(_map_and_move, pool.alignment, None),
        learned,
        options.control,
    )
    if lacking := sorted(name for name, own in found.items() if not own and name not in learned):
        raise InputError(
            f"There are no rows of the class {options.control!r} in {listed(lacking)}."
        )
    mapped = {name: own for name, own in found.items() if own}
    if known := found.keys() & learned:
        mapped |= pool.states.only(known).total(partial(_learned, pool.alignment), samples=True)
    maps = {name: state_map for name, (state_map, _) in mapped.items()}
    applied = {name: partial(pool.feature_map.moved, own) for name, own in maps.items()}
    writer = partial(_aligned, applied, columns_of(catalogue), inputs.roles.categorical)
    rows, dropped, notes = by_state.write_all(context, inputs, jobs, number, writer)
    refused = sorted(name for name, own in maps.items() if own.refused)
    if (axes := pool.feature_map.folded) is not None:
        notes.append(f"Wide rows are aligned along {axes.shape[1]} principal axes only.")
    return Aligned(
        number,
        tuple(path for path, _ in jobs),
        rows,
        dropped,
        pool.alignment.summary(),
        tuple(sorted(maps)),
        tuple(refused),
        _largest_moves(pool, columns_of(catalogue), {s: own[1] for s, own in mapped.items()}),
        (*refusal_notes(refused), *odd, *notes),
    )


def _map_and_move(
    alignment: Alignment, name: str | None, summary: Summary
) -> tuple[StateMap, Array]:
    """A state's map, and what that adds to its mean. `name` is given for a learning state only."""
    state_map = alignment.map(summary.completed() if name is None else summary, name)
    X = rows_of(summary).features
    return state_map, (state_map(X) - X).mean(axis=0)


def _learned(
    alignment: Alignment, name: str, summary: Summary
) -> dict[str, tuple[StateMap, Array]]:
    return {name: _map_and_move(alignment, name, summary)}


def _largest_moves(
    pool: ModelAlignment, columns: Sequence[str], moves: Mapping[str, Array]
) -> dict[str, tuple[str, float]]:
    if not pool.feature_map.by_column:
        return {}
    spread, encoding = np.sqrt(pooled(pool.states).covariance.diagonal()), pool.feature_map.encoding
    if encoding:
        columns = encoding.columns(columns)
        spread *= [level is None for level in encoding.levels]  # categories are not aligned
    shifts = {name: move / np.where(spread > 0, spread, np.inf) for name, move in moves.items()}
    most = {name: int(np.abs(shifts[name]).argmax()) for name in sorted(shifts, key=natural)}
    return {name: (columns[i], float(shifts[name][i])) for name, i in most.items()}


def _aligned(
    maps: Mapping[str, Callable[[Rows], Array]],
    columns: Sequence[str],
    categories: Sequence[str],
    table: Table,
    batch: Batch,
    suffix: str,
) -> tuple[Sequence[str], Rows, dict[str, Any]]:
    rows = by_state.mapped(maps, batch, len(columns))
    lists = table.lists if suffix == ".parquet" else {}
    if not lists and not categories:
        return columns, rows, {}
    packed = {
        name: pa.ListArray.from_arrays(np.arange(len(rows) + 1) * len(own), rows[:, own].ravel())
        for name, own in lists.items()
    }
    # Categories are not aligned. They pass through with the columns that are no features.
    apart = {place for own in lists.values() for place in own} | {*map(columns.index, categories)}
    single = [i for i in range(len(columns)) if i not in apart]
    return [columns[i] for i in single], rows[:, single], packed
