"""The moments step: each state's summary, from stored pieces and the rows that none covers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lifestream.core.kernel import Product
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.cache import Need, Prefilter, SummaryCache
from lifestream.pipeline.moments.prefilter import WIDE, model_basis
from lifestream.pipeline.moments.spans import length
from lifestream.pipeline.moments.stored import StoredStates
from lifestream.pipeline.moments.summarising import (
    merge_partitions,
    product_for,
    summarise_partition,
    write_summaries,
)
from lifestream.pipeline.moments.workplan import plan_work
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.schema import columns_of
from lifestream_storage.format.catalogue import Catalogue, Change
from lifestream_storage.format.shards import Shard
from lifestream_storage.format.sweep import sweep_superseded

_Group = tuple[str, Sequence[int]]


def update(context: Context) -> int:
    """Bring the moments up to date, reading only rows that they do not yet cover.

    `fit` and `check` do this themselves; calling it first only moves the work earlier.

    Returns
    -------
    int
        The number of rows that were new.
    """

    def attempt() -> int:
        catalogue = context.repository.read()
        model = row_status.current_model(catalogue)
        if model is None and len(columns_of(catalogue)) > WIDE:
            return 0  # the first fit decides on a prefilter
        basis = None if model is None else model_basis(catalogue, model)
        needs = _needs(context, SummaryCache(catalogue, basis), _groups(catalogue, model))
        _meet(context, catalogue, [need for need in needs if not need.met], basis)
        return sum(row_status.count_rows(catalogue, need.state, need.unread) for need in needs)

    return context.repository.retrying(attempt)


def gather(
    context: Context,
    catalogue: Catalogue,
    rows: Mapping[str, Sequence[int]],
    basis: Prefilter | None = None,
    *,
    merge: bool = False,
) -> StoredStates:
    """The summaries of these rows. Call it, and use its result, inside `Repository.retrying`.

    Whatever has to be read is kept as a new piece. With `merge`, each state's pieces become one,
    after which no subset of these rows can be had without reading it again.
    """
    needs = _needs(context, SummaryCache(catalogue, basis), rows.items())
    parts: dict[str, list[str]] = {state: [] for state in rows}
    work = []
    for need in needs:
        if merge and not need.met:
            work.append(need)
            continue
        parts[need.state] += need.parts
        if need.unread:
            work.append(replace(need, shards=need.unread, parts=(), exact=True))
    for path, need in _meet(context, catalogue, work, basis).items():
        parts[need.state].append(path)
    counts = {state: row_status.count_rows(catalogue, state, rows[state]) for state in sorted(rows)}
    return StoredStates(
        context, counts, parts, basis.width if basis else len(columns_of(catalogue))
    )


def _needs(context: Context, pieces: SummaryCache, groups: Iterable[_Group]) -> list[Need]:
    exact = context.precision == "float64"
    return [need for state, shards in groups for need in pieces.needs(state, shards, exact=exact)]


def _groups(catalogue: Catalogue, model: int | None) -> list[_Group]:
    """Rows are merged only with rows that every later check and fit will treat alike."""
    if model is None:
        return list(row_status.everything(catalogue).items())
    groups: list[_Group] = []
    for state, shards in row_status.unlearned(catalogue, model).items():
        window = catalogue["windows"].get(state, {})
        marks = [set(window.get(mark, ())) for mark in ("checked", "latest", "drifted")]
        alike: dict[tuple[bool, ...], list[int]] = {}
        for number in shards:
            alike.setdefault(tuple(number in mark for mark in marks), []).append(number)
        groups += [(state, numbers) for numbers in alike.values()]
    return groups


def _meet(
    context: Context, catalogue: Catalogue, needs: Sequence[Need], basis: Prefilter | None
) -> dict[str, Need]:
    """Write and commit one piece for each need. Gives them by folder."""
    if not needs:
        return {}
    repository, compute = context.repository, context.compute
    records, columns = catalogue["shards"], len(columns_of(catalogue))
    shards = {n: Shard(**records[str(n)], number=n) for n in {n for x in needs for n in x.unread}}
    plan = plan_work(compute, needs, shards, columns, basis.width if basis else columns)
    unread = [shards[n] for n in sorted(shards)]
    product: Product = "float32" if context.precision == "float32" else "float64"
    if unread and context.precision == "auto" and not basis:
        (product,) = compute.map(partial(product_for, repository, "auto", columns), [unread])

    partitions = [
        [(state_group.needs, partition) for partition in state_group.partitions]
        for state_group in plan.state_groups
    ]
    total = sum(
        length(partition)
        for state_group in plan.state_groups
        for partition in state_group.partitions
    )
    with compute.progress("Computing moments", total) as advance:
        written = compute.reduce(
            partial(summarise_partition, repository, product, basis),
            partitions,
            [
                partial(write_summaries, repository, state_group.needs)
                for state_group in plan.state_groups
            ],
            merge=merge_partitions,
            need=plan.task_memory,
            advance=advance,
            size=_partition_rows,
        )
    made = {
        path: need
        for state_group, paths in zip(plan.state_groups, written, strict=True)
        for path, need in zip(paths, state_group.needs, strict=True)
    }

    def decide(now: Catalogue) -> Change:
        row_status.require_unchanged(catalogue, now, {n for need in needs for n in need.shards})
        return SummaryCache(now, basis).added(made, product)

    # What this step retires stays until the next one, so that running readers rarely start again.
    sweep_superseded(repository, grace=0)
    repository.commit_or_discard(made, decide)
    return made


def _partition_rows(work: Any) -> int:
    return length(work[1])
