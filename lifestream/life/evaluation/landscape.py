"""Where each learning state lies along a few of a model's directions, for drawing."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.moments import Moments
from lifestream.core.states import States, Summary
from lifestream.life.evaluation.guessing import Expectation
from lifestream.life.model import Model

POINTS = 150


@dataclass(frozen=True, eq=False)
class Place:
    """One state, in the pool's standard deviations."""

    mean: Array
    covariance: Array
    points: Array
    """(rows, directions). There may be none."""


def locate(
    model: Model, states: States, directions: Sequence[int], with_points: Collection[str]
) -> dict[str, Place]:
    """For a conditional model, rows are taken less what the pool expects of their targets."""
    priors = dict(zip(model.states, model.priors, strict=True))
    expectation = Expectation.of(
        states.total(partial(_weighted, priors, model.pool.embedder.conditional))
    )
    weights = model.directions[:, list(directions)]
    variances = np.sum(weights * (expectation.covariance @ weights), axis=0)
    # Directions have unit variance unless the target leaves no noise in them.
    weights = weights / np.sqrt(np.maximum(variances, 1e-6))
    place = partial(_place, expectation, weights)
    return states.total(place) | states.only(with_points).total(place, samples=True)


def _weighted(priors: dict[str, float], conditional: bool, name: str, summary: Summary) -> Moments:
    moments = summary.moments if conditional else summary.moments.marginal()
    return moments.weighted(priors[name])


def _place(
    expectation: Expectation, weights: Array, name: str, summary: Summary
) -> dict[str, Place]:
    sample, points = summary.sample, np.empty((0, weights.shape[1]))
    if sample is not None:
        points = expectation.residuals(sample[:POINTS]) @ weights
    return {name: Place(*expectation.residual_moments(summary.moments, weights), points)}
