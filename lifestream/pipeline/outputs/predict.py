"""The predict step: files stream through a model's predictor, adapted to each of their states."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
from scipy.special import softmax

from lifestream.adapt.linear import Linear
from lifestream.adapt.predicting.predictor import FEWEST_ROWS, Predictor
from lifestream.core.arrays import Array, Rows
from lifestream.core.extremes.bounds import Bounds, clipped
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.options import with_keywords
from lifestream.core.states import Summary
from lifestream.core.wording import listed
from lifestream.heldout.metrics import Expected
from lifestream.life.model import Model
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.predictor import class_labels, on_columns, require_predictor
from lifestream.pipeline.models.versions import load_model, resolve_number
from lifestream.pipeline.outputs.options import PredictOptions
from lifestream.pipeline.outputs.state_summaries import per_state
from lifestream.pipeline.outputs.writer import (
    ONE_STATE,
    Columns,
    Inputs,
    Written,
    by_state,
    plan_jobs,
    write,
)
from lifestream.pipeline.records.schema import roles_of
from lifestream_storage.batch import Batch
from lifestream_storage.reading import Table


@dataclass(frozen=True)
class Predicted(Written):
    adapted: tuple[str, ...]
    """The states that were adapted to."""
    expected: Expected
    """The score to expect in a new state, for the way in which these rows were predicted."""


@partial(with_keywords, kind=PredictOptions)
def predict(
    context: Context,
    *sources: str | os.PathLike[str],
    to: str | os.PathLike[str],
    model: int | None = None,
    options: PredictOptions,
) -> Predicted:
    """Write the predicted target of the rows in these files, in their order.

    Each state is adapted to from its rows in all the files, where that helped on held-out states.

    Parameters
    ----------
    sources
        Files, folders, globs and URLs. They need no target.
    to
        A .parquet, .csv, .npy, .zarr or .h5ad. If it holds `{name}`, each file is written to its
        own output, with its name in that place, in parallel.
    model
        A version. By default the current one.
    {options}

    Returns
    -------
    Predicted
    """
    catalogue = context.repository.read()
    number = resolve_number(catalogue, model)
    predictor = require_predictor(context.repository, catalogue, number)
    fitted = load_model(context.repository, catalogue, number)
    jobs = plan_jobs(context, sources, to, bool(options.keep))
    adapts = predictor.adapts and not options.no_state
    inputs = Inputs.with_states(context, catalogue, options, stateless=not adapts)
    fixed, odd = _rule(predictor, fitted, None), list[str]()
    rules: dict[str, Callable[[Rows], Array] | None] = {ONE_STATE: None}
    if adapts:
        files = [file for some in jobs.values() for file in some]
        rules, odd = per_state(context, inputs, files, fitted, partial(_adapted, predictor, fitted))
    maps = {name: rule or fixed for name, rule in rules.items()}
    convert = partial(_predictions, maps, roles_of(catalogue).target, class_labels(predictor))
    written = write(context, catalogue, number, inputs, jobs, convert)
    notes = [*odd, *written.notes]
    if adapts and (small := sorted(name for name, rule in rules.items() if rule is None)):
        notes.append(f"Not adapted to, as they have under {FEWEST_ROWS} rows: {listed(small)}.")
    return Predicted(
        adapted=tuple(sorted(name for name, rule in rules.items() if rule)),
        expected=predictor.expected if adapts else predictor.unadapted,
        **vars(replace(written, notes=tuple(notes))),
    )


def _adapted(predictor: Predictor, model: Model, state: Summary) -> Callable[[Rows], Array] | None:
    return _rule(predictor, model, state) if state.moments.count >= FEWEST_ROWS else None


def _rule(predictor: Predictor, model: Model, state: Summary | None) -> Callable[[Rows], Array]:
    bounds = model.bounds and model.bounds.of_state(state.probe if state else None)
    rule = on_columns(predictor.linear_rule(state), model.feature_map)
    return partial(_applied, bounds, model.feature_map.front, rule)


def _applied(bounds: Bounds | None, feature_map: FeatureMap, rule: Linear, X: Rows) -> Array:
    return rule(feature_map(clipped(bounds, X)))


def _predictions(
    rules: Mapping[str, Callable[[Rows], Array]],
    targets: Sequence[str],
    classes: Rows,
    table: Table,
    batch: Batch,
    suffix: str,
) -> Columns:
    if not len(classes):
        outputs = by_state(rules, batch, len(targets))
        return Columns([f"predicted_{name}" for name in targets], outputs)
    maps = {name: partial(_probabilities, rule) for name, rule in rules.items()}
    outputs = by_state(maps, batch, len(classes))
    likeliest = pa.array(classes.tolist()).take(outputs.argmax(axis=1))
    names = [f"probability_{name}" for name in classes]
    return Columns(names, outputs, {f"predicted_{targets[0]}": likeliest})


def _probabilities(rule: Callable[[Rows], Array], X: Rows) -> Array:
    return softmax(rule(X), axis=1)
