"""A dry run: the memory, disk and work of a fit, from the catalogue alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lifestream.compute.budget import BASELINE
from lifestream.core.options import taking
from lifestream.core.sample import capacity
from lifestream.pipeline.context import Context, Result
from lifestream.pipeline.models.fit import prepare
from lifestream.pipeline.moments.cache import SummaryCache
from lifestream.pipeline.moments.principal_axes import PASSES, basis_memory
from lifestream.pipeline.moments.spans import length
from lifestream.pipeline.moments.stored import is_narrow, reducer_memory, summaries_held
from lifestream.pipeline.moments.workplan import plan_work
from lifestream.pipeline.options import FitRequest
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.schema import columns_of
from lifestream_storage.format.shards import SHARDS

_REDUCER_CUBES = 16
"""Operations per state, over features³: whitening, an eigendecomposition, and the ratio."""


@dataclass(frozen=True)
class Estimate(Result):
    """Predictions, in bytes and floating-point operations."""

    states: int
    new_rows: int
    """The rows that have no moments yet."""
    read: int
    """The most bytes of rows that are read. A task skips much that holds none of its states."""
    written: int
    operations: int
    memory: int
    """The peak of the largest process."""
    tasks: int


@taking(FitRequest)
def estimate(context: Context, options: FitRequest) -> Estimate:
    """Predict what `fit` would take with the same arguments. Nothing is read or written.

    Returns
    -------
    Estimate
    """
    catalogue, budget = context.repository.read(), context.compute.budget
    learning, basis = prepare(catalogue, options)
    shards, columns = catalogue[SHARDS], len(columns_of(catalogue))
    width, cache = basis.width if basis else columns, SummaryCache(catalogue, basis)
    exact = context.precision == "float64"
    requests = [
        n for s, rows in learning.rows.items() for n in cache.requests(s, rows, exact=exact)
    ]
    requests = [request for request in requests if not request.is_cached]
    rows = [row_status.count_rows(catalogue, request.state, request.unread) for request in requests]
    itemsize = max((np.dtype(shard.dtype).itemsize for shard in shards.values()), default=8)

    def peak(each: int, beside: int, tasks: int) -> int:
        return beside + each * min(budget.share(each, beside).tasks, tasks)

    n_states, read, tasks = len(learning.rows), 0, 0
    conditional = bool(learning.settings.conditional)
    sizes = (row_status.count_rows(catalogue, *state) for state in learning.rows.items())
    held = summaries_held(context, width, sizes) if conditional or is_narrow(context, width) else 0
    peaks = [held + peak(*reducer_memory(width, conditional), n_states)]
    if requests:
        plan = plan_work(context.compute, requests, shards, columns, width)
        read, tasks = sum(map(length, plan.partitions)), len(plan.partitions)
        peaks.append(plan.task_memory * plan.tasks_at_once)
    kept = sum(
        min(row_status.count_rows(catalogue, n.state, n.shards), capacity(width)) for n in requests
    )
    written = 8 * width**2 * (len(requests) + 5) + kept * width * (8 if basis else itemsize)
    per_row = width**2 + (2 * columns * width if basis else 0)
    if basis:
        written += 8 * columns * width * (1 if basis.folder else 2)
    if basis and not basis.folder:
        read, per_row = read + PASSES * sum(rows), per_row + 4 * PASSES * columns * width
        peaks.append(peak(*basis_memory(columns, width), budget.threads))
    rank = min(learning.settings.rank or width, width)
    return Estimate(
        states=n_states,
        new_rows=sum(rows),
        read=read * columns * itemsize,
        written=written,
        operations=sum(rows) * per_row + n_states * _REDUCER_CUBES * rank * width * rank,
        memory=BASELINE + max(peaks),
        tasks=tasks,
    )
