"""Stored moments against the same moments, computed again from the rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np

from lifestream.core.moments import Moments
from lifestream.core.states import Summary
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.basis import FrozenMap, model_basis, store_basis
from lifestream.pipeline.moments.cache import SummaryRequest, read_summary
from lifestream.pipeline.moments.summarising import run_plan
from lifestream.pipeline.moments.workplan import plan_work
from lifestream.pipeline.records.schema import columns_of
from lifestream.pipeline.records.tables import MODELS, MOMENTS
from lifestream_storage.errors import DamagedStoreError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

_Round = dict[str, SummaryRequest]
"""Cached summaries that share no rows, by folder."""


def wrong_moments(context: Context, damaged: Collection[str]) -> tuple[int, list[str]]:
    """How many cached summaries were compared, and the folders of those that differ.

    Those that are `damaged`, or whose rows or basis are, cannot be compared.
    """
    catalogue = context.repository.read()
    compared, wrong = 0, []
    for basis in _bases(catalogue, damaged):
        for cached in _rounds(catalogue, basis, damaged):
            compared += len(cached)
            wrong += _compare(context, catalogue, basis, cached)
    return compared, wrong


def _bases(catalogue: Catalogue, damaged: Collection[str]) -> list[FrozenMap | None]:
    models = [number for number, record in catalogue[MODELS].items() if not record.lost]
    found = [*(model_basis(catalogue, number) for number in models), store_basis(catalogue)]
    return [None, *{b.name: b for b in found if b and b.folder not in damaged}.values()]


def _rounds(
    catalogue: Catalogue, basis: FrozenMap | None, damaged: Collection[str]
) -> list[_Round]:
    shards = catalogue[SHARDS]
    unsound = {n for n, s in shards.items() if any(p in damaged for p in s.folders.values())}
    rounds: list[tuple[_Round, set[tuple[str, int]]]] = []
    for record in catalogue[MOMENTS].values():
        state, numbers, path = record.state, record.shards, record.folders["summary"]
        if record.basis != (basis and basis.name) or path in damaged or unsound & set(numbers):
            continue
        if record.fences is None:  # no step uses it
            continue
        units = {(state, number) for number in numbers}
        if not (free := [one for one in rounds if units.isdisjoint(one[1])]):
            rounds += (free := [({}, set())])
        given = [shards[n].folders[f"summary:{state}"] for n in numbers if not shards[n].has_rows]
        unread = [n for n in numbers if shards[n].has_rows]
        free[0][0][path] = SummaryRequest(
            state, tuple(numbers), tuple(given), tuple(unread), fences=record.fences
        )
        free[0][1].update(units)
    return [cached for cached, _ in rounds]


def _compare(
    context: Context, catalogue: Catalogue, basis: FrozenMap | None, cached: _Round
) -> list[str]:
    repository, compute, columns = context.repository, context.compute, len(columns_of(catalogue))
    width = basis.width if basis else columns
    plan = plan_work(compute, list(cached.values()), catalogue[SHARDS], columns, width)
    paths = {request: path for path, request in cached.items()}
    differing = partial(_differing, repository, paths)
    wrong = run_plan(context, "Checking moments", plan, "float64", basis, differing)
    return [path for some in wrong for path in some]


def _differing(
    repository: Repository,
    paths: Mapping[SummaryRequest, str],
    requests: Sequence[SummaryRequest],
    read: Mapping[str, Summary],
) -> list[str]:
    wrong = []
    for i, request in enumerate(requests):
        path = paths[request]
        parts = [read[str(i)].moments] if request.unread else []
        if request.parts:
            parts.append(read_summary(repository, request.parts).moments)
        try:
            stored = read_summary(repository, [path], samples=False).moments
        except DamagedStoreError:
            continue  # it was sound a moment ago, so a fit has since merged and deleted it
        if not _agree(stored, sum(parts[1:], parts[0])):
            wrong.append(path)
    return wrong


def _agree(stored: Moments, fresh: Moments) -> bool:
    """Whether they differ by no more than another order of summation would explain."""
    if (stored.classes, stored.indicators) != (fresh.classes, fresh.indicators):
        return False
    if not np.isfinite(fresh.scatter).all():  # only its probe is ever used
        return not np.isfinite(stored.scatter).all()
    if stored.means.shape != fresh.means.shape:
        return False
    if stored.indicators:
        fresh = fresh.widened(stored.indicators)  # with the same fills
    spread = np.sqrt(np.maximum(fresh.covariance.diagonal(), 0))
    slack = max(4096 * stored.product_eps, 1e-9) * spread + 1e-13 * np.abs(fresh.mean)
    limit = fresh.count * (np.outer(spread + slack, slack) + np.outer(slack, spread))
    return bool(
        np.array_equal(stored.counts, fresh.counts)
        # A rare class may lie far from the others, where rounding is coarser.
        and np.all(
            np.abs(stored.means - fresh.means)
            <= np.outer(np.sqrt(fresh.count / fresh.counts), slack)
        )
        and np.all(np.abs(stored.scatter - fresh.scatter) <= limit)
    )
