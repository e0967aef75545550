"""The refit step: learning the harmless new rows, if the result passes the gate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lifestream.life.model import Model
from lifestream.pipeline.checks.calibrated import calibrated, load_calibrated
from lifestream.pipeline.checks.gate import objections
from lifestream.pipeline.context import Context, retried
from lifestream.pipeline.models.fit import fit_once
from lifestream.pipeline.models.results import StoredModel
from lifestream.pipeline.models.training_rows import choose_rows
from lifestream.pipeline.models.versions import load_model, resolve_number
from lifestream.pipeline.options import FitRequest
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.tables import (
    CALIBRATIONS,
    MODELS,
    REFITS,
    ModelRecord,
    RefitRecord,
)
from lifestream_storage.errors import ConflictError
from lifestream_storage.format.catalogue import Catalogue, Change, combine, now
from lifestream_storage.format.repository import Repository


@dataclass(frozen=True)
class Refit:
    """What became of a refit.

    Attributes
    ----------
    model : StoredModel or None
        The new current model. None if it was refused, or if there was nothing harmless to learn.
    reasons : tuple of str
        Why it was refused, if it was.
    """

    model: StoredModel | None = None
    reasons: tuple[str, ...] = ()


class _RefusedError(Exception):
    """Its arguments are the reasons."""


@retried
def refit(
    context: Context, changes: Mapping[str, Any] | None = None, *, steady: bool = True
) -> Refit:
    """Learn the rows that `check` found harmless, in a way that is safe to leave unattended.

    The new model has the current one's settings and number of features, and is turned onto its
    coordinates. It is stored and promoted only if it is no worse on held-out states, and still
    catches the drifts in the store. Checks against it also use the last model that `fit` made.

    Parameters
    ----------
    changes
        Options of `fit`, by name, in place of the current model's. `n_components`, `rank` and
        `conditional` change only to a number, True or False, and are never chosen anew.
    steady
        Give the very same features, unless others would halve their dependence on the state. The
        pool, the limits and the predictor are still learned anew.

    Returns
    -------
    Refit
    """
    return _refit(context, changes or {}, steady)


def _has_news(catalogue: Catalogue, number: int, request: FitRequest) -> bool:
    """Whether this fit would learn any rows, or labels, that this model has not."""
    rows = choose_rows(catalogue, request).rows
    changed = row_status.changed_since(catalogue, catalogue[MODELS][number].version)
    known = row_status.without(row_status.learned(catalogue, number), changed)
    return bool(row_status.without(rows, known))


def _refit(context: Context, changes: Mapping[str, Any], steady: bool) -> Refit:
    repository = context.repository
    catalogue = repository.read()
    number = resolve_number(catalogue, None)
    request = refit_request(repository, catalogue, changes)
    if not _has_news(catalogue, number, request):
        return Refit()
    try:
        return Refit(fit_once(context, request, None, partial(_review, context, number), steady))
    except _RefusedError as error:
        refused = RefitRecord(now(), number, None, list(error.args))
        repository.commit(lambda latest: latest.appended(REFITS, refused))
        return Refit(None, error.args)


def refit_request(
    repository: Repository, catalogue: Catalogue, changes: Mapping[str, Any] | None = None
) -> FitRequest:
    """A fit like the current model's, but for `changes`, of its rows and the harmless new ones."""
    number, changes = resolve_number(catalogue, None), changes or {}
    options = vars(catalogue[MODELS][number].options) | dict(changes)
    options |= _pinned(load_model(repository, catalogue, number), changes)
    return FitRequest(**options, checked_only=True)


def _pinned(model: Model, changes: Mapping[str, Any]) -> dict[str, Any]:
    """What the model chose for itself, as options, so that the refit does not choose anew."""
    chosen = {
        "n_components": "all" if model.keeps_columns else model.k,
        "conditional": model.settings.conditional,
        "rank": model.settings.rank,
    }
    return {name: value for name, value in chosen.items() if not isinstance(changes.get(name), int)}


def _review(
    context: Context,
    previous: int,
    catalogue: Catalogue,
    record: ModelRecord,
) -> tuple[ModelRecord, Callable[[Catalogue, int], Change]]:
    """Refuse the model, or give its record and what to commit with it."""
    repository, number = context.repository, catalogue.next_number(MODELS)
    with_it = catalogue.after(catalogue.appended(MODELS, record))
    candidate = calibrated(context, catalogue, with_it, number)
    current = load_calibrated(context, catalogue, previous)
    new = row_status.without(
        row_status.learned(with_it, number), row_status.learned(catalogue, previous)
    )
    if reasons := objections(context, current, candidate, new):
        repository.discard(record.folders.values())
        raise _RefusedError(*reasons)
    calibration = candidate.saved(repository)

    def promoted(latest: Catalogue, number: int) -> Change:
        if row_status.current_model(latest) != previous:
            raise ConflictError("Another process changed the current model meanwhile.")
        passed = latest.appended(REFITS, RefitRecord(now(), previous, number))
        return combine(passed, CALIBRATIONS.put(number, calibration))

    return replace(record, reference=catalogue[MODELS][previous].reference or previous), promoted
