"""The evaluate step. The table "evaluations" keeps the latest results, for reports."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from typing import Any, Literal

from lifestream.core.sample import capacity
from lifestream.core.settings import Settings
from lifestream.core.states import States, StatesInMemory, Summary
from lifestream.evaluation.holdout import count_folds, evaluate_states
from lifestream.evaluation.results import Evaluation
from lifestream.pipeline import codec, standing
from lifestream.pipeline.basis import frozen_basis, learn_basis, model_basis
from lifestream.pipeline.budget import BASELINE, MB
from lifestream.pipeline.context import Context
from lifestream.pipeline.fit import prepare
from lifestream.pipeline.learning import Choice
from lifestream.pipeline.moments import gather
from lifestream.pipeline.pieces import Basis
from lifestream.pipeline.schema import columns_of
from lifestream.pipeline.standing import Selection
from lifestream.pipeline.stored import StoredStates, reducer_memory
from lifestream_storage.catalogue import Catalogue, Change, Record, now

_KEPT = 8
_SMALL = 200 * MB


def evaluate(
    context: Context,
    n_components: int | Literal["auto"] | None = None,
    *,
    conditional: bool | None = None,
    rank: int | Literal["all"] | None = None,
    shrinkage: float | Literal["auto"] | None = None,
    priors: Literal["rows", "uniform"] | Mapping[str, float] | None = None,
    method: Literal["standardised", "paper"] | None = None,
    states: Sequence[str] | None = None,
    window: int | None = None,
    half_life: float | None = None,
    folds: int | None = None,
) -> Evaluation:
    """Does LIFE help here? Hold states out, refit without them, and score them across k.

    It covers the rows that a fit would learn from, and makes or changes no model.

    Parameters
    ----------
    n_components, conditional, rank, shrinkage, priors, method, states, window, half_life
        As for `fit`. None stands for the current model's setting. Without a model it stands for
        `fit`'s default, except that a store with a target is evaluated conditionally.
        `n_components` adds a k to those scored, and `rank="all"` lifts the model's rank cut.
    folds
        How many groups of states to hold out in turn. By default 10, or 5 past 100 states.

    Returns
    -------
    lifestream.evaluation.Evaluation
    """
    given = {
        "n_components": n_components,
        "conditional": conditional,
        "rank": rank,
        "shrinkage": shrinkage,
        "priors": priors,
        "method": method,
        "states": [states] if isinstance(states, str) else states and list(map(str, states)),
        "window": window,
        "half_life": half_life,
    }
    given = {name: value for name, value in given.items() if value is not None}
    return context.repository.retrying(
        lambda: _as_fit_would(context, context.repository.read(), given, folds, reuse=False)
    )


def evaluation_for_report(context: Context, catalogue: Catalogue, number: int | None) -> Evaluation:
    """Of a model's own settings and rows, so that it is computed once however much arrives."""
    if number is None:
        return _as_fit_would(context, catalogue, {}, None, reuse=True)
    record, rows = catalogue["models"][str(number)], standing.learned(catalogue, number)
    stored = context.repository.folder(record["folders"]["model"]).values["settings"]
    settings = codec.from_json(Settings, stored)
    return _run(context, catalogue, rows, settings, model_basis(catalogue, number), None, True)


def in_memory_if_small(states: StoredStates) -> States:
    """For work of many passes: opening a small summary takes longer than using it."""
    m = states.features
    size = sum(8 * m * (m + min(rows, capacity(m))) for rows in states.rows.values())
    if size > min(_SMALL, (states.context.compute.budget.memory - BASELINE) / 4):
        return states
    return StatesInMemory(states.total(_itself, samples=True))


def _itself(name: str, summary: Summary) -> dict[str, Summary]:
    return {name: summary}


def _as_fit_would(
    context: Context, catalogue: Catalogue, given: dict[str, Any], folds: int | None, *, reuse: bool
) -> Evaluation:
    count_folds(3, folds)  # refuses before the long part
    number = standing.current_model(catalogue)
    options = _inherited(catalogue, number, given) | given
    if options.get("rank") == "all":
        options["rank"] = None
    choice = Choice(*(options.pop(name, None) for name in ("states", "window", "half_life")))
    learning, width = prepare(catalogue, Settings(**options), choice)
    context.compute.slots(*reducer_memory(width or len(columns_of(catalogue))))
    basis = None
    if width:
        basis = model_basis(catalogue, number) if number else None
        if basis is None or basis.width < width:
            basis = frozen_basis(catalogue, width)
        basis = basis or learn_basis(context, catalogue, learning.rows, width)
    found = _run(context, catalogue, learning.rows, learning.settings, basis, folds, reuse)
    left_out = [note for note in learning.notes if note.startswith("Left out")]
    return replace(found, notes=(*found.notes, *left_out))


def _inherited(
    catalogue: Catalogue, number: int | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    if number is None:
        shards = catalogue["shards"].values()
        labelled = {state for shard in shards if shard["labelled"] for state in shard["states"]}
        return {"conditional": len(labelled) > 1}
    record = catalogue["models"][str(number)]
    options = dict(record["settings"])
    if "rank" in given:
        del options["n_components"]  # it may not fit within another rank
    if given.keys().isdisjoint({"states", "window"}):
        options["window"] = record["window"]
        if isinstance(options["priors"], dict) and "priors" not in given and not record["window"]:
            # States that came later have no prior.
            options["states"] = sorted(standing.learned(catalogue, number))
    return options


def _run(
    context: Context,
    catalogue: Catalogue,
    rows: Selection,
    settings: Settings,
    basis: Basis | None,
    folds: int | None,
    reuse: bool,
) -> Evaluation:
    repository, shards = context.repository, sorted({n for ns in rows.values() for n in ns})
    contents = [catalogue["shards"][str(n)]["folders"] for n in shards]
    question = [codec.to_json(settings), rows, contents, basis and basis.name, folds]
    key = sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()[:16]
    if reuse and (record := catalogue["evaluations"].get(key)):
        return codec.load(repository, record["folders"]["evaluation"], Evaluation)

    states = in_memory_if_small(gather(context, catalogue, rows, basis))
    with context.compute.progress("Holding states out", count_folds(len(rows), folds)) as advance:
        found = evaluate_states(states, settings, folds, advance)
    if basis:
        note = (
            f"The rows are wide, so “raw” stands for their {basis.width:,} leading principal axes, "
            "which were found with the held-out states among the rows."
        )
        found = replace(found, notes=(*found.notes, note))

    def decide(latest: Catalogue) -> Change:
        standing.require_unchanged(catalogue, latest, shards)
        table = latest["evaluations"]
        retired = sorted(table, key=lambda old: -table[old]["version"])[_KEPT - 1 :]
        entry = {"evaluated": now(), "version": latest.version, "folders": {"evaluation": path}}
        change: dict[str, Record | None] = dict.fromkeys(retired)
        return {"evaluations": change | {key: entry}}

    with suppress(PermissionError):  # a reader may look at a store that they cannot write to
        path = codec.save(repository, "evaluations", found)
        repository.commit_or_discard([path], decide)
    return found
