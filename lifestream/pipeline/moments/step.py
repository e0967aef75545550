"""The moments step: each state's summary, from the cache and from the rows that it lacks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from lifestream.core.gross import GrossValues
from lifestream.core.summarising.kernel import Product
from lifestream.core.summarising.running import UnsquarableError
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.basis import WIDE, FrozenMap, model_basis
from lifestream.pipeline.moments.cache import SummaryCache, SummaryRequest
from lifestream.pipeline.moments.gross import unsquarable
from lifestream.pipeline.moments.stored import StoredStates
from lifestream.pipeline.moments.summarising import product_for, run_plan, write_summaries
from lifestream.pipeline.moments.workplan import plan_work
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.schema import columns_of
from lifestream.pipeline.records.tables import WINDOWS, Window
from lifestream_storage.format.catalogue import Catalogue, Change
from lifestream_storage.format.shards import SHARDS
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
        requests = _requests(context, SummaryCache(catalogue, basis), _groups(catalogue, model))
        _summarise(
            context, catalogue, [request for request in requests if not request.is_cached], basis
        )
        return sum(
            row_status.count_rows(catalogue, request.state, request.unread) for request in requests
        )

    return context.repository.retrying(attempt)


def gather(
    context: Context,
    catalogue: Catalogue,
    rows: Mapping[str, Sequence[int]],
    basis: FrozenMap | None = None,
    *,
    merge: bool = False,
) -> StoredStates:
    """The summaries of these rows. Call it, and use its result, inside `Repository.retrying`.

    Whatever has to be read is cached. With `merge`, each state's cached summaries become one,
    so a later call for only some of these shards has to read them again.
    """
    requests = _requests(context, SummaryCache(catalogue, basis), rows.items())
    parts: dict[str, list[str]] = {state: [] for state in rows}
    work, gross = [], GrossValues()
    for request in requests:
        if merge and not request.is_cached:
            work.append(request)
            continue
        parts[request.state] += request.parts
        gross += request.gross
        if request.unread:
            work.append(replace(request, shards=request.unread, parts=(), exact=True))
    for path, request in _summarise(context, catalogue, work, basis).items():
        parts[request.state].append(path)
        gross += request.gross
    counts = {state: row_status.count_rows(catalogue, state, rows[state]) for state in sorted(rows)}
    return StoredStates(
        context, counts, parts, basis.width if basis else len(columns_of(catalogue)), gross
    )


def _requests(
    context: Context, cache: SummaryCache, groups: Iterable[_Group]
) -> list[SummaryRequest]:
    exact = context.precision == "float64"
    return [
        request
        for state, shards in groups
        for request in cache.requests(state, shards, exact=exact)
    ]


def _groups(catalogue: Catalogue, model: int | None) -> list[_Group]:
    """The shards whose moments may be merged: those that later checks and fits treat alike."""
    if model is None:
        return list(row_status.everything(catalogue).items())
    groups: list[_Group] = []
    for state, shards in row_status.unlearned(catalogue, model).items():
        window = catalogue[WINDOWS].get(state, Window())
        marks = set(window.checked), set(window.latest), set(window.drifted)
        alike: dict[tuple[bool, ...], list[int]] = {}
        for number in shards:
            alike.setdefault(tuple(number in mark for mark in marks), []).append(number)
        groups += [(state, numbers) for numbers in alike.values()]
    return groups


def _summarise(
    context: Context,
    catalogue: Catalogue,
    requests: Sequence[SummaryRequest],
    basis: FrozenMap | None,
) -> dict[str, SummaryRequest]:
    """Summarise each requested state's rows and commit the summaries. Returns them by folder."""
    if not requests:
        return {}
    repository, compute = context.repository, context.compute
    records, columns = catalogue[SHARDS], len(columns_of(catalogue))
    shards = {n: records[n] for n in {n for x in requests for n in x.unread}}
    plan = plan_work(compute, requests, shards, columns, basis.width if basis else columns)
    unread = [shards[n] for n in sorted(shards)]
    product: Product = "float32" if context.precision == "float32" else "float64"
    if unread and context.precision == "auto" and not basis:
        (product,) = compute.map(partial(product_for, repository, "auto", columns), [unread])

    try:
        write = partial(write_summaries, repository)
        written = run_plan(context, "Computing moments", plan, product, basis, write)
    except UnsquarableError as error:
        raise unsquarable(catalogue, error, basis is not None) from None
    made = {
        path: replace(request, gross=paths[path])
        for group, paths in zip(plan.state_groups, written, strict=True)
        for path, request in zip(paths, group.requests, strict=True)
    }

    def decide(now: Catalogue) -> Change:
        row_status.require_unchanged(
            catalogue, now, {n for request in requests for n in request.shards}
        )
        return SummaryCache(now, basis).added(made, product)

    # What this step retires stays until the next one, so that running readers rarely start again.
    sweep_superseded(repository, grace=0)
    repository.commit_or_discard(made, decide)
    return made
