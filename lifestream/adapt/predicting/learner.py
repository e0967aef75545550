"""Fitting any `Choice` to one set of labelled states, which gives a `Recipe`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lifestream.adapt.head import Head
from lifestream.adapt.linear import Linear
from lifestream.adapt.matching import Shape, matched
from lifestream.adapt.predicting.classes import ClassModel
from lifestream.adapt.predicting.heads import Foreign, logistic
from lifestream.adapt.predicting.predictor import Adjustment, Choice, Recipe
from lifestream.core.arrays import Array, Rows
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample
from lifestream.core.states import States, Summary
from lifestream.heldout.metrics import Task
from lifestream.heldout.ridge import Ridge
from lifestream.heldout.rows import positions, rows_of


class Trimmed(Summary):
    """A summary whose sample was cut short on purpose, and still stands for its state."""


def sample_of(summary: Summary) -> Sample:
    cut = summary.sample if isinstance(summary, Trimmed) else None
    return rows_of(summary) if cut is None else cut


@dataclass(frozen=True, eq=False)
class Pooled:
    """Labelled states, taken together."""

    moments: Moments
    within: Array
    """The features' scatter about each state's own mean."""

    @classmethod
    def of(cls, states: States) -> Pooled:
        return cls(*states.total(_pool))

    def through(self, front: Linear) -> Pooled:
        return Pooled(front.moments(self.moments), front.times(front.times(self.within).T))

    @property
    def goal(self) -> Shape:
        count = self.moments.count
        return Shape(count, self.moments.mean[: len(self.within)], self.within / count)


def _pool(name: str, summary: Summary) -> tuple[Moments, Array]:
    return summary.moments, summary.moments.marginal().scatter


@dataclass(frozen=True, eq=False)
class OwnModel:
    """The user's estimator, and the map from standardised features back to its input."""

    estimator: Any
    before: Linear


@dataclass(frozen=True, eq=False)
class PredictionProblem:
    """What every fold of one search shares."""

    task: Task
    count: float
    """The rows of all learning states."""
    weights: Mapping[str, float]
    """What a row of each state counts for, if not 1."""
    own: OwnModel | None = None
    dropping: Linear | None = None
    """Projects out the directions that hurt LIFE's predictor on held-out states."""


@dataclass(frozen=True, eq=False)
class _Aligned:
    path: Ridge
    X: Array
    y: Rows
    weights: Array
    """How many rows each one of `X` stands for."""
    means: Array
    """Each state's mean before it was aligned, and then its mean target."""

    def linear(self, ridge: float) -> Linear:
        return Linear(*self.path.solve(ridge))


class Learner:
    """Fits recipes on demand, and keeps what they share. Each alignment is one pass.

    Parameters
    ----------
    states
        Labelled states, before `front`.
    pooled
        Their pool, after `front`.
    most_rows
        How many sampled rows, in all, the heads that need rows may learn from.
    """

    def __init__(
        self,
        states: States,
        front: Linear,
        pooled: Pooled,
        problem: PredictionProblem,
        most_rows: int,
    ) -> None:
        self.goal = pooled.goal
        self._states, self._task, self._own = states, problem.task, problem.own
        each = rows_per_state(states.rows, most_rows)
        self._term = partial(_align, front, pooled.moments, self.goal, problem, each)
        self._aligned: dict[Adjustment, _Aligned] = {}
        self._heads: dict[tuple[Adjustment, float], Head] = {}

    def recipe(self, choice: Choice, *, with_classes: bool = False) -> Recipe:
        aligned, head = self._align(choice.alignment), self._head(choice)
        classes = level = None
        if with_classes or choice.refinement != "none":
            linear = head if isinstance(head, Linear) else aligned.linear(choice.ridge)
            classes = ClassModel.of(aligned.path, choice.ridge, linear)
        if choice.level:
            level = _level(aligned, aligned.linear(choice.ridge), *choice.level)
        return Recipe(choice, head, classes, level)

    def _head(self, choice: Choice) -> Head:
        aligned, (first, second) = self._align(choice.alignment), choice.blend
        if not self._own and not second:
            return aligned.linear(choice.ridge).scaled(first)
        key = choice.alignment, 0 if self._own else choice.penalty
        if key not in self._heads and self._own:
            outputs, classes = aligned.path.effects.shape[1], bool(self._task.classes)
            X = self._own.before(aligned.X)
            fitted = Foreign.fit(self._own.estimator, X, aligned.y, outputs, classes)
            self._heads[key] = fitted.after(self._own.before)
        elif key not in self._heads:
            self._heads[key] = logistic(
                aligned.X, aligned.y, aligned.weights, aligned.path, choice.penalty
            )
        if self._own:
            return self._heads[key]
        return aligned.linear(choice.ridge or 1).scaled(first) + self._heads[key].scaled(second)

    def _align(self, alignment: Adjustment) -> _Aligned:
        if alignment not in self._aligned:
            moments, parts = self._states.total(partial(self._term, alignment), samples=True)
            ordered = zip(*(parts[name] for name in sorted(parts)), strict=True)
            path = Ridge.of(moments, self._task)
            self._aligned[alignment] = _Aligned(path, *map(np.concatenate, ordered))
        return self._aligned[alignment]


def rows_per_state(rows: Mapping[str, int], most: int) -> int:
    """How many rows each state may give, if small states leave their share to the others."""
    sizes = sorted(rows.values())
    for i, size in enumerate(sizes):
        if size * (len(sizes) - i) > most:
            return max(most // (len(sizes) - i), 1)
        most -= size
    return sizes[-1]


def _align(
    front: Linear,
    pooled: Moments,
    goal: Shape,
    problem: PredictionProblem,
    most_rows: int,
    alignment: Adjustment,
    name: str,
    summary: Summary,
) -> tuple[Moments, dict[str, tuple[Rows, ...]]]:
    """One state after `alignment`: its moments, and its part of each array of `_Aligned`."""
    moments, rows = front.moments(summary.moments), sample_of(summary)[:most_rows]
    X, means = front(rows.features), moments.mean[None]
    if alignment == "dropped":
        onto = problem.dropping
    elif alignment == "offsets":
        onto = Linear.shift(-_offset(moments, pooled))
    else:
        onto = None if alignment == "none" else matched(Shape.of(moments), goal, alignment)
    if onto:
        moments, X = onto.moments(moments), onto(X)
    truth = problem.task.truth(rows)
    if alignment not in ("none", "dropped") and not moments.classes:  # its level is learned apart
        level = means[0] - pooled.mean
        level[: moments.n_features] = 0
        moments = replace(moments, means=moments.means - level)
        truth = truth - level[moments.n_features :]
    moments = moments.weighted(moments.count * problem.weights.get(name, 1))
    return moments, {name: (X, truth, np.full(len(X), moments.count / len(X)), means)}


def _offset(moments: Moments, pooled: Moments) -> Array:
    """How far a state lies from the pool, beyond what its mix of classes explains."""
    if not moments.classes:
        return (moments.mean - pooled.mean)[: moments.n_features]
    expected = pooled.means[positions(moments.classes, pooled.classes)]
    return moments.counts @ (moments.means - expected) / (moments.count + 1)


def _level(aligned: _Aligned, head: Linear, share: float, ridge: float) -> Linear:
    """The map from a state's mean features to its mean target.

    It is `share` times the head, plus a ridge regression over states of what that leaves.
    """
    m, path = len(aligned.path.mean), aligned.path
    offsets, levels = aligned.means[:, :m] - path.mean, aligned.means[:, m:] - path.target_mean
    weights = share * head.weights
    left = levels - offsets @ weights
    U, sizes, Vt = np.linalg.svd(offsets - offsets.mean(axis=0), full_matrices=False)
    weights = weights + Vt.T * (sizes / (sizes**2 + ridge * len(U))) @ (U.T @ left)
    return Linear(weights, (levels - offsets @ weights).mean(axis=0) - path.mean @ weights)
