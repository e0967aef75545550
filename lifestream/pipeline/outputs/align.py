"""The align step: files stream through the map that takes each of their states onto the pool."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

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
from lifestream.pipeline.outputs.options import AlignOptions
from lifestream.pipeline.outputs.pool import ModelAlignment
from lifestream.pipeline.outputs.state_summaries import per_state
from lifestream.pipeline.outputs.writer import (
    Columns,
    Inputs,
    Written,
    by_state,
    plan_jobs,
    write,
)
from lifestream.pipeline.records.schema import columns_of
from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.reading import Table


@dataclass(frozen=True)
class Aligned(Written):
    summary: str
    """What is matched, within what, and onto what."""
    states: tuple[str, ...]
    refused: tuple[str, ...]
    """The states that were left as they are."""
    moved: dict[str, tuple[str, float]]
    """For each state, the column whose mean is moved most, and by how many standard deviations of
    the learning rows. It is empty for rows that are aligned along principal axes."""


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
    inputs = Inputs.with_states(context, catalogue, options, stateless=False)
    pool = context.repository.retrying(lambda: ModelAlignment.of(context, number, options))
    files, learned = [file for some in jobs.values() for file in some], pool.states.rows
    new, odd = per_state(
        context,
        inputs,
        files,
        pool.model,
        partial(_map_and_move, pool.alignment, None),
        learned,
        options.control,
    )
    if lacking := sorted(name for name, pair in new.items() if not pair and name not in learned):
        raise InputError(
            f"There are no rows of the class {options.control!r} in {listed(lacking)}."
        )
    mapped = {name: pair for name, pair in new.items() if pair}
    if known := new.keys() & learned:
        mapped |= pool.states.only(known).total(partial(_learned, pool.alignment), samples=True)
    maps = {name: state_map for name, (state_map, _) in mapped.items()}
    applied = {name: partial(pool.feature_map.moved, one) for name, one in maps.items()}
    convert = partial(_aligned, applied, columns_of(catalogue), inputs.roles.categorical)
    written = write(context, catalogue, number, inputs, jobs, convert)
    moves = {name: move for name, (_, move) in mapped.items()}
    refused = sorted(name for name, one in maps.items() if one.refused)
    notes = [*refusal_notes(refused), *odd, *written.notes]
    if (axes := pool.feature_map.folded) is not None:
        notes.append(f"Wide rows are aligned along {axes.shape[1]} principal axes only.")
    return Aligned(
        summary=pool.alignment.summary(),
        states=tuple(sorted(maps)),
        refused=tuple(refused),
        moved=_largest_moves(pool, columns_of(catalogue), moves),
        **vars(replace(written, notes=tuple(notes))),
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
) -> Columns:
    rows = by_state(maps, batch, len(columns))
    lists = table.lists if suffix == ".parquet" else {}
    if not lists and not categories:
        return Columns(columns, rows)
    packed = {
        name: pa.ListArray.from_arrays(
            np.arange(len(rows) + 1) * len(places), rows[:, places].ravel()
        )
        for name, places in lists.items()
    }
    # Categories are not aligned. They pass through with the columns that are no features.
    apart = set(map(columns.index, categories)).union(*lists.values())
    single = [i for i in range(len(columns)) if i not in apart]
    return Columns([columns[i] for i in single], rows[:, single], packed)
