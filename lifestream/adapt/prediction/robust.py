"""Learning a predictor that does not rest on a model's shortcut, or else says what rests on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lifestream.adapt.prediction.balancing import Balance, Balanced
from lifestream.adapt.prediction.examples import Examples, Keys, Quota, SampledRows, Source, draw
from lifestream.adapt.prediction.learning import Learned, Reader, Sums, learn
from lifestream.adapt.prediction.predictor import Predictor
from lifestream.adapt.prediction.settings import PredictorSettings
from lifestream.adapt.prediction.views import Frame
from lifestream.core.arrays import Array, Rows
from lifestream.core.moments import Moments
from lifestream.core.states import States, StatesInMemory, Summary
from lifestream.heldout.folds import FOLDS, Split, score_held, shuffled
from lifestream.heldout.metrics import Expected, Task, score_range
from lifestream.heldout.rows import rows_of
from lifestream.life.model import Model
from lifestream.life.remarks import behind
from lifestream.life.suspect import Suspect

_TURNED_STATES, _TURNED_ROWS = 8, 256
_SCORED_VALUES, _SCORED_ROWS = 2**23, (4096, 2**15)
_LEAST_GROUP = 10


def learn_robustly(
    states: States,
    model: Model | None,
    rows: Reader | None,
    settings: PredictorSettings,
    columns: Sequence[str],
    *,
    estimator: Any = None,
    earlier: tuple[Sums, Reader] | None = None,
    spelled: Callable[[str], str] = str,
) -> Learned:
    """`learn`, with what the model bars removed for every head.

    `columns` are the user's names, and `spelled` gives the user's name for a class.
    """
    if model and (model.avoided or model.drops_shortcut):
        states, features = states.only(model.states), model.feature_map.names(columns)
        learned = _without(states, model, rows, settings, estimator, features, spelled)
    else:
        learned = learn(states, model, rows, settings, estimator=estimator, earlier=earlier)
    if model and learned.layout.frame.projection and (model.cut or model.k < model.pool.rank):
        linear, own = replace(settings, heads="linear"), None if estimator is None else rows
        # Rows so wide that the fit chose a rank take long to learn from, so its axes stand in.
        axes = replace(model, k=model.pool.rank) if model.decision and model.decision.cut else None
        plain = learn(states, axes, own, linear, estimator=estimator).predictor.plain
        learned = replace(learned, predictor=replace(learned.predictor, plain=plain))
    if not (model and (suspect := model.kept_suspect) and learned.held_out):
        return learned
    loss = _loss_if_turned(states.only(learned.sums.names), learned, suspect)
    names = tuple(behind(model, columns, suspect.patterns)[0])

    def warned(expected: Expected) -> Expected:
        score = max(expected.mean - loss, score_range(expected.metric)[0])
        return replace(expected, if_turned=score, suspects=names) if loss > 0 else expected

    predictor = learned.predictor
    expected, unadapted = warned(predictor.expected), warned(predictor.unadapted)
    return replace(learned, predictor=replace(predictor, expected=expected, unadapted=unadapted))


def _without(
    states: States,
    model: Model,
    rows: Reader | None,
    settings: PredictorSettings,
    estimator: Any,
    features: Sequence[str],
    spelled: Callable[[str], str],
) -> Learned:
    """Where weights cannot undo the shortcut, only linear heads are sure not to find it again.

    The weights balance all states together. Among a few states they balance none alone, so rows
    are held out in place of states, and nothing adapts.
    """
    task, names = Task.of(states, settings.scoring), tuple(states.rows)
    source = rows(task, names) if rows else SampledRows(states, task, names)
    balance = Balance.of(model, source, list(states.rows.values()), len(task.classes))
    pooled, linear = balance.possible and len(names) < FOLDS, replace(settings, heads="linear")
    if balance.possible:
        seen = StatesInMemory({"": Summary(states.total(_moments))}) if pooled else states
        balanced = Balanced(source, balance, pooled)
        learned = learn(
            seen, model, lambda *_: balanced, settings, estimator=estimator, balanced=True
        )
    else:
        learned = learn(states, model, rows, linear, estimator=estimator)
    predictor = learned.predictor
    if learned.held_out and (pooled or model.avoided):
        sample, outputs = _held_out(learned, source, states, len(model.pool.mean))
        truth = sample.labels if task.classes else sample.y
        weights = sample.weights * balance(sample.X, sample.y, sample.states)
        if pooled:
            by_state = {
                names[state]: predictor.scored(outputs[at], truth[at], weights[at])
                for state, at in sample.by_state()
            }
            expected = Expected.of(task.metric, by_state)
            predictor = replace(predictor, expected=expected, unadapted=expected)
        if model.avoided:
            worst = _worst_group(predictor, balance, sample, outputs, features, names, spelled)
            both = (
                replace(e, worst_group=worst) for e in (predictor.expected, predictor.unadapted)
            )
            predictor = replace(predictor, expected=next(both), unadapted=next(both))
    return replace(learned, predictor=predictor, held_out={} if pooled else learned.held_out)


def _moments(name: str, summary: Summary) -> Moments:
    return summary.moments


def _held_out(
    learned: Learned, source: Source, states: States, width: int
) -> tuple[Examples, Array]:
    """A sample of the model's features, and each row's outputs from a fold that lacked it."""
    quota = Quota.of(states.rows.values(), int(np.clip(_SCORED_VALUES // width, *_SCORED_ROWS)))
    keyed = partial(_keyed, learned.layout.frame)
    sample: Examples = source.total(partial(draw, keyed, quota))["draw"].sample
    sample = sample[np.isin(learned.layout.fold_of(sample), list(learned.held_out))]
    folds, outputs = (
        learned.layout.fold_of(sample),
        np.empty((len(sample), learned.predictor.width)),
    )
    for fold, predictor in learned.held_out.items():
        outputs[folds == fold] = predictor.rule()(sample.X[folds == fold])
    return sample, outputs


def _keyed(frame: Frame, X: Rows) -> tuple[Keys, Array]:
    return frame.keyed(X)[0], X.astype(float)


def _worst_group(
    predictor: Predictor,
    balance: Balance,
    sample: Examples,
    outputs: Array,
    features: Sequence[str],
    states: Sequence[str],
    spelled: Callable[[str], str],
) -> tuple[str, float] | None:
    """The name and score of the worst group: its R², or the accuracy of one class within it."""
    grouping, task = replace(balance.grouping, clusters=None), predictor.task
    labels = sample.labels if task.classes else np.zeros(len(sample), int)
    groups = np.unique(grouping(sample.X, sample.states), return_inverse=True)[1]
    cells = np.unique(groups * predictor.width + labels, return_inverse=True)[1]
    if task.classes:
        each = (predictor.chosen(outputs) == labels) * 1.0
    else:
        each = 1 - np.mean((outputs - sample.y) ** 2 / task.variances, axis=1)
    scores = np.bincount(cells, each * sample.weights) / np.bincount(cells, sample.weights)
    if not (large := np.bincount(cells) >= _LEAST_GROUP).any():
        return None
    worst = np.argmin(np.where(large, scores, np.inf))
    rows = sample[cells == worst]
    parts = [f"state {states[rows.states[0]]}"] * grouping.by_state
    for column, edges in zip(grouping.named.argmax(axis=0), grouping.edges, strict=True):
        values = rows.X[:, column]
        if np.ptp(values):
            ends = np.concatenate([[-np.inf], edges, [np.inf]])[np.searchsorted(edges, values[0]) :]
            parts.append(f"{features[column]} from {ends[0]:.2g} to {ends[1]:.2g}")
        elif "=" not in features[column]:
            parts.append(f"{features[column]}={values[0]:.3g}")
        elif values[0]:  # one level of a category
            parts.append(features[column])
    parts += [f"class {spelled(task.classes[rows.labels[0]])}"] if task.classes else []
    return ", ".join(parts), float(scores[worst])


def _loss_if_turned(states: States, learned: Learned, suspect: Suspect) -> float:
    """What some held-out states' scores lose, row by row, if the suspect points the other way."""
    losses: list[float] = []
    for name in shuffled(states)[:_TURNED_STATES]:
        if predictor := learned.held_out.get(learned.sums.folds[name]):
            term = partial(_loss, predictor, suspect)
            losses += score_held(states, Split((), (name,)), term).values()
    known = [loss for loss in losses if np.isfinite(loss)]
    return float(np.mean(known)) if known else 0.0


def _loss(predictor: Predictor, suspect: Suspect, summary: Summary) -> float:
    rows, moments = rows_of(summary)[:_TURNED_ROWS], summary.moments
    turned = suspect.turned(rows.features, moments.mean[: moments.n_features])
    outputs, truth = (
        predictor.rule()(np.vstack([rows.features, turned])),
        predictor.task.truth(rows),
    )
    before, after = (predictor.scored(half, truth) for half in np.split(outputs, 2))
    return before - after
