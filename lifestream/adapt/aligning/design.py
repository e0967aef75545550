"""What an alignment must leave in place: the effects of covariates, and of the target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lifestream.adapt.aligning.state_map import StateMap
from lifestream.adapt.linear import Linear, scales_of
from lifestream.adapt.matching import Shape
from lifestream.core.arrays import Array, Rows
from lifestream.core.moments import Moments
from lifestream.core.states import States, Summary
from lifestream.heldout.rows import positions

_BETWEEN = 1e-4
"""The weight of differences between states, which decide only what is constant within them."""


@dataclass(frozen=True, eq=False)
class Design:
    """The regression of the columns on covariates and the target, within states.

    The target enters as its numbers, or as an indicator of each class.
    """

    free: Rows
    """The columns that are aligned. The others are covariates."""
    residual: Linear | None
    """From all columns to the free ones, less the covariates' effects. None without covariates."""
    classes: tuple[str, ...]
    effects: Array
    """(target, free columns). It has no rows if the target is not used."""
    target: Shape
    """The target's pooled mean, and its covariance within states."""

    def residuals(self, summary: Summary) -> Summary:
        if self.residual is None:
            return summary
        sample = summary.sample and replace(
            summary.sample, features=self.residual(summary.sample.features)
        )
        return Summary(self.residual.moments(summary.moments), sample)

    def target_of(self, moments: Moments) -> Shape:
        joint, m = _joint(self.classes, True, moments), moments.n_features
        return Shape(joint.count, joint.mean[m:], joint.covariance[m:, m:])

    def given(self, goal: Shape, target: Shape, sign: int = 1) -> Shape:
        """`goal` with this target's effects added, or with sign -1, taken away."""
        mean = goal.mean + sign * (target.mean - self.target.mean) @ self.effects
        spread = self.effects.T @ target.covariance @ self.effects
        return Shape(goal.count, mean, goal.covariance + sign * spread)

    def restored(self, found: StateMap) -> StateMap:
        """A map of the residuals, as a map of all columns that keeps the covariates' effects."""
        if self.residual is None:
            return found
        width = len(self.residual.weights)
        place = Linear(np.eye(width)[self.free], np.zeros(width))
        change = Linear(found.linear.matrix - np.eye(len(self.free)), found.linear.bias)
        linear = place.after(change.after(self.residual)) + Linear(np.eye(width), place.bias)
        membership = found.membership and found.membership.after(self.residual)
        offsets = None if found.offsets is None else place(found.offsets)
        return StateMap(linear, membership, offsets, found.refused)


def learn_design(
    states: States, width: int, preserved: Sequence[int], classes: tuple[str, ...], labelled: bool
) -> Design:
    """`labelled` says that every state has a target, whose effects are to be kept."""
    free = np.setdiff1d(np.arange(width), preserved)
    if not len(preserved) and not labelled:
        return Design(free, None, (), np.zeros((0, width)), Shape(0, np.zeros(0), np.zeros((0, 0))))
    total, within = states.total(partial(_term, classes, labelled))
    known = np.array([*preserved, *range(width, len(within))], int)
    mixed = within + _BETWEEN * total.scatter
    scale = scales_of(total.mean, total.covariance)[known, None]
    inner = mixed[np.ix_(known, known)] / scale / scale.T
    slopes = np.linalg.pinv(inner, 1e-10, True) @ (mixed[np.ix_(known, free)] / scale) / scale
    residual = None
    if len(preserved):
        weights = np.eye(width)[:, free]
        weights[list(preserved)] = -slopes[: len(preserved)]
        residual = Linear(weights, total.mean[list(preserved)] @ slopes[: len(preserved)])
    target = Shape(total.count, total.mean[width:], within[width:, width:] / total.count)
    return Design(free, residual, classes, slopes[len(preserved) :], target)


def _term(
    classes: tuple[str, ...], labelled: bool, name: str, summary: Summary
) -> tuple[Moments, Array]:
    joint = _joint(classes, labelled, summary.moments)
    return joint, joint.scatter


def _joint(classes: tuple[str, ...], labelled: bool, moments: Moments) -> Moments:
    """The moments of the features and the target side by side, as if all were features."""
    if not labelled:
        return moments.marginal()
    if classes:
        indicators = positions(moments.classes, classes)[:, None] == np.arange(len(classes))
        means = np.hstack([moments.means, indicators])
        scatter = np.pad(moments.scatter, (0, len(classes)))
        return replace(moments, means=means, scatter=scatter).without_classes()
    return replace(moments, n_targets=0)
