"""The fit step: moments, the reducer, and a new model version."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from lifestream.core.errors import DataError
from lifestream.core.remarks import remarks
from lifestream.core.settings import Settings
from lifestream.core.solver import solve
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.training_rows import Choice, TrainingRows, choose_rows
from lifestream.pipeline.models.versions import StoredModel, describe, made_current
from lifestream.pipeline.moments.prefilter import basis_width, frozen_basis, learn_basis
from lifestream.pipeline.moments.step import gather
from lifestream.pipeline.moments.stored import reducer_memory
from lifestream.pipeline.records import codec, row_status
from lifestream.pipeline.records.schema import columns_of
from lifestream_storage.format.catalogue import Catalogue, Change, combine, now


def fit(
    context: Context,
    n_components: int | Literal["auto"] = "auto",
    *,
    conditional: bool = False,
    rank: int | None = None,
    shrinkage: float | Literal["auto"] = "auto",
    priors: Literal["rows", "uniform"] | Mapping[str, float] = "rows",
    method: Literal["standardised", "paper"] = "standardised",
    states: Sequence[str] | None = None,
    window: int | None = None,
    half_life: float | None = None,
    accept: Sequence[str] = (),
    checked_only: bool = False,
    new_basis: bool = False,
    promote: bool = True,
) -> StoredModel:
    """Fit a new model version. Only rows that have no moments yet are read.

    Parameters
    ----------
    n_components, conditional, rank, shrinkage, priors, method
        As for `lifestream.LIFE`.
    states
        Learn from these states only. The others are then left for `check`.
    window
        Learn from this many states only: those that were most recently added to.
    half_life
        Halve a state's prior for every so many states that are more recent.
    accept
        States whose drifted rows are to be learned. Otherwise such rows are left out.
    checked_only
        Also leave out the rows that await a verdict from the current model.
    new_basis
        For wide rows, find the prefilter afresh, which reads all rows again.
    promote
        Make the new model the current one.
    """
    settings = Settings(n_components, conditional, rank, shrinkage, priors, method)
    choice = Choice(states, window, half_life, accept or (), checked_only)
    return context.repository.retrying(lambda: _fit(context, settings, choice, new_basis, promote))


def prepare(
    catalogue: Catalogue, settings: Settings, choice: Choice
) -> tuple[TrainingRows, int | None]:
    """The rows to learn from, and the width of the prefilter if there is to be one."""
    columns = len(columns_of(catalogue))
    require_room(settings, columns)
    return choose_rows(catalogue, settings, choice), basis_width(columns, settings.rank)


def require_room(settings: Settings, columns: int) -> None:
    most = min(columns, settings.rank or columns)
    if settings.n_components != "auto" and settings.n_components > most:
        limit = f"the store has only {most}" if most == columns else f"the rank is {most}"
        raise DataError(f"Cannot keep {settings.n_components} features: {limit}.")


def _fit(
    context: Context, settings: Settings, choice: Choice, new_basis: bool, promote: bool
) -> StoredModel:
    repository = context.repository
    catalogue = repository.read()
    learning, width = prepare(catalogue, settings, choice)
    columns = columns_of(catalogue)
    context.compute.slots(*reducer_memory(width or len(columns)))  # refuses before the long part
    basis = None
    if width:
        basis = None if new_basis else frozen_basis(catalogue, width)
        basis = basis or learn_basis(context, catalogue, learning.rows, width)

    model = solve(
        gather(context, catalogue, learning.rows, basis, merge=promote), learning.settings
    )
    if basis:
        model = replace(model, prefilter=basis.read(repository))
    path = codec.save(repository, "models", model)
    whole = choice.states is None and choice.window is None
    record = {
        "fitted": now(),
        "settings": codec.to_json(settings) | {"half_life": choice.half_life},
        "version": catalogue.version,
        "states": None if whole else sorted(learning.rows),
        "window": choice.window,
        "left_out": learning.left_out,
        "accepted": list(choice.accept),
        "basis": basis and {"name": basis.name, "width": basis.width},
        "k": model.k,
        "dependence": model.dependence,
        "n_states": len(model.states),
        "rows": int(model.rows.sum()),
        "notes": [*remarks(model, columns), *learning.notes],
        "stale": [],
        "folders": {"model": path},
    }
    number = 0

    def decide(latest: Catalogue) -> Change:
        nonlocal number
        number = latest.next_number("models")
        row_status.require_unchanged(
            catalogue, latest, {n for ns in learning.rows.values() for n in ns}
        )
        row_status.require_no_new_drift(catalogue, latest, learning.rows)
        added = latest.appended("models", record)
        return combine(added, made_current(latest.after(added), number) if promote else {})

    return describe(repository.commit_or_discard([path], decide), number, model)
