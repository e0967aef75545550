"""Learning a predictor: every choice is made on held-out states.

The search sees a bounded part of the data: some states' moments, and some of their sampled rows.
The chosen recipes are then learned from all states.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np

from lifestream.adapt.linear import Linear
from lifestream.adapt.predicting.candidates import MOST_CLASSES, candidates
from lifestream.adapt.predicting.learner import (
    Learner,
    OwnModel,
    Pooled,
    PredictionProblem,
    Trimmed,
    rows_per_state,
)
from lifestream.adapt.predicting.plan import Plan, choose
from lifestream.adapt.predicting.predictor import Choice, Predictor, Recipe
from lifestream.adapt.predicting.trials import Blend, Episode, Trials
from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample
from lifestream.core.states import States, Summary
from lifestream.core.summarising.kernel import Coded, summarise
from lifestream.heldout.folds import FOLDS, shuffled
from lifestream.heldout.metrics import Expected, Task
from lifestream.heldout.rows import has_rows, rows_of
from lifestream.life.model import Model

MOST_AXES = 512
"""Wider rows are predicted from this many principal axes of the standardised columns."""


class NoTargetError(DataError):
    """No state has a target in all its rows."""


def learn_predictor(states: States, model: Model | None = None, estimator: Any = None) -> Predictor:
    """A predictor of the states' target. States without one are passed over.

    Parameters
    ----------
    states
        With one labelled state only, penalties are chosen on held-out rows, and nothing adapts.
    model
        Its priors weigh the states. A shortcut that it dropped is not used.
    estimator
        A scikit-learn estimator to use in place of the linear heads. It learns from every row of
        the states' samples.
    """
    states = states.only(states.total(_if_labelled))
    if not states.rows:
        raise NoTargetError("A predictor needs a target, and no state has one.")
    pooled = Pooled.of(states)
    task = Task.of(states)
    total = pooled.moments.marginal()
    front, plain_front = _fronts(total, model, estimator is None)
    several = len(states.rows) > 1
    problem = PredictionProblem(task, total.count, _row_weights(model) if model and several else {})
    if estimator is not None:
        before = front.inverse() if front.weights.ndim == 1 else Linear.shift(front.bias * 0)
        problem = replace(problem, own=OwnModel(estimator, before))
    elif model and model.decision and model.decision.reason == "helps":
        patterns = model.pool.colouring @ model.eigenvectors[:, model.k :]
        gone = np.linalg.qr(front.times(patterns.T).T)[0]
        if gone.shape[1] < len(gone):
            dropping = Linear(np.eye(len(gone)) - gone @ gone.T, np.zeros(len(gone)))
            problem = replace(problem, dropping=dropping)

    most_states, most_rows = _budget(len(front.bias), task)
    names = shuffled(states)
    some = states.only(names[:most_states])

    def trials_for(
        front: Linear, problem: PredictionProblem
    ) -> tuple[Trials | None, tuple[str, ...]]:
        term = partial(_trimmed, front, rows_per_state(some.rows, most_rows))
        summaries, simulated = some.total(term, samples=True)
        parts = summaries if several else _split(summaries[names[0]])
        return Trials(parts, problem) if len(parts) > 1 else None, tuple(sorted(simulated))

    trials, simulated = trials_for(front, problem)
    scores: list[dict[str, float]] = [{}, {}, {}]
    if trials is None:
        only: Blend = ((Choice(ridge=1.0), 1.0),)
        plan = Plan(only[0][0], only, only, only)
    else:
        plan, scores[0], scores[1] = _search(trials, several)
    if trials and several:
        plain: Trials | None = trials
        if plain_front is not front:
            own = problem.own and OwnModel(estimator, plain_front.inverse())
            plain = trials_for(plain_front, replace(problem, own=own))[0]
        scores[2] = _plain_scores(plain or trials)

    rows = sum(states.rows.values()) if problem.own else 16 * most_rows if task.classes else 1
    learner = Learner(states, front, pooled.through(front), problem, rows)

    def recipes(blend: Blend) -> tuple[Recipe, ...]:
        return tuple(replace(learner.recipe(choice), weight=weight) for choice, weight in blend)

    expected, unadapted, plain_score = (
        Expected.of(task.metric, s if several else {}) for s in scores
    )
    return Predictor(
        task=task,
        front=Linear(front.matrix, front.bias) if estimator is None else front,
        goal=learner.goal,
        fixed=recipes(plan.fixed),
        usual=() if plan.usual == plan.fixed else recipes(plan.usual),
        unusual=() if plan.unusual == plan.fixed or not plan.gate else recipes(plan.unusual),
        watcher=learner.recipe(plan.base, with_classes=True) if plan.gate else None,
        gate=plan.gate,
        expected=expected,
        unadapted=unadapted,
        plain=plain_score,
        simulated=simulated,
    )


def _search(trials: Trials, adapt: bool) -> tuple[Plan, dict[str, float], dict[str, float]]:
    """The plan, and each state's score with and without adapting.

    A state is scored by the plan that the other folds' scores would choose, because the best of
    many candidates has an optimistic score.
    """
    fixed, adapted = candidates(trials, adapt)
    episodes = trials.whole + (trials.rebalanced() if adapted and trials.task.classes else [])
    with_adapting, without = {}, {}
    for fold in range(len(trials.learners)):
        plan = choose(trials, fixed, adapted, [e for e in episodes if e.fold != fold])
        for e in (e for e in trials.whole if e.fold == fold):
            found = trials.outputs(plan.blend(trials, e), e)
            with_adapting[e.name] = trials.task.score(found, e.truth)
            without[e.name] = trials.task.score(trials.outputs(plan.fixed, e), e.truth)
    plan = choose(trials, fixed, adapted, episodes)

    def calibrated(blend: Blend, where: list[Episode]) -> Blend:
        factor = trials.factor(blend, where)
        return tuple((choice, weight * factor) for choice, weight in blend)

    def used(blend: Blend) -> Blend:
        if blend == plan.fixed:
            return calibrated(blend, trials.whole)
        return calibrated(blend, [e for e in episodes if plan.blend(trials, e) == blend])

    plan = replace(plan, fixed=used(plan.fixed), usual=used(plan.usual), unusual=used(plan.unusual))
    return plan, with_adapting, without


def _plain_scores(trials: Trials) -> dict[str, float]:
    penalty = trials.plain_penalty
    choice = Choice(ridge=penalty)
    if 0 < len(trials.task.classes) <= MOST_CLASSES:
        choice = Choice(penalty=penalty, blend=(0.0, 1.0))
    pairs = zip(trials.try_once(choice), trials.whole, strict=True)
    return {e.name: trials.task.score(outputs, e.truth) for outputs, e in pairs}


def _budget(width: int, task: Task) -> tuple[int, int]:
    """How many states and rows the search may use. Its time and memory follow from these."""
    outputs = len(task.classes or task.variances)
    states = np.clip(2**22 // (width * (width + outputs)), 10, 30 if task.classes else 128)
    return int(states), int(np.clip(2**23 // (width * max(outputs, 4)), 2048, 6000))


def _fronts(total: Moments, model: Model | None, bounded: bool) -> tuple[Linear, Linear]:
    """The maps to the predictor's standardised features, and to the plain model's."""
    covariance = total.covariance
    scale = (model.feature_map if model else FeatureMap()).scaling(total).scale
    standard = Linear(1 / scale, -total.mean / scale)

    def within(basis: Array | None) -> Linear:
        if bounded and (len(scale) if basis is None else basis.shape[1]) > MOST_AXES:
            basis = np.eye(len(scale)) if basis is None else basis
            inner = basis.T @ (covariance / np.outer(scale, scale)) @ basis
            basis = basis @ np.linalg.eigh(inner)[1][:, -MOST_AXES:]
        return standard if basis is None else Linear(basis, basis[0] * 0).after(standard)

    plain = within(None)
    if not (model and model.settings.conditional):
        return plain, plain
    # What merely hurts an unadapted predictor may serve an adapted one, so the search decides.
    optional = model.decision is not None and model.decision.reason == "helps"
    if (optional or model.k == model.pool.rank) and not model.cut:
        return plain, plain
    kept = model.directions[:, : model.pool.rank if optional else model.k]
    return within(np.linalg.qr(scale[:, None] * kept)[0]), plain


def _row_weights(model: Model) -> dict[str, float]:
    return dict(zip(model.states, model.priors / model.rows * model.rows.sum(), strict=True))


def _if_labelled(name: str, summary: Summary) -> list[str]:
    return [name] if summary.moments.labelled else []


def _trimmed(
    front: Linear, most_rows: int, name: str, summary: Summary
) -> tuple[dict[str, Summary], list[str]]:
    rows = rows_of(summary)
    picked = rows[np.arange(min(most_rows, len(rows)))]
    sample = replace(picked, features=front(picked.features))
    simulated = [] if has_rows(summary) else [name]
    return {name: Trimmed(front.moments(summary.moments), sample)}, simulated


def _split(summary: Summary) -> Mapping[str, Summary]:
    """Folds of one state's rows. Equal rows fall in one fold, in whatever order they came."""
    rows: Sample = summary.sample  # type: ignore[assignment]
    keys = np.array([crc32(row.tobytes()) for row in rows.features.round(4) + 0.0])
    target: Any = rows.targets
    if rows.labels is not None:
        names, codes = np.unique(rows.labels, return_inverse=True)
        target = Coded(codes, names.tolist())
    return summarise(rows.features, Coded(keys % FOLDS, [str(i) for i in range(FOLDS)]), target)
