"""The affine map that gives one state the mean, scales or covariance of another.

A state's moments are noisy, so each difference is shrunk by the share of it that sampling noise
explains (James–Stein). A large state is matched exactly, and a single row hardly moves.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lifestream.adapt.linear import Linear, power, scales_of
from lifestream.core.arrays import Array, axes
from lifestream.core.moments import Moments

Match = Literal["means", "scales", "covariance"]

_RIDGE = 1e-2
"""Added to both correlation matrices, so that directions with no variance are not stretched."""


@dataclass(frozen=True, eq=False)
class Shape:
    """The mean and covariance of some rows."""

    count: float
    mean: Array = axes("feature")
    covariance: Array = axes("feature", "feature_2")

    @classmethod
    def of(cls, moments: Moments) -> Shape:
        features = moments.marginal()
        return cls(features.count, features.mean, features.covariance)

    @property
    def scale(self) -> Array:
        return scales_of(self.mean, self.covariance)


def matched(state: Shape, goal: Shape, match: Match) -> Linear:
    """The map that takes `state` onto `goal`."""
    centre = goal.mean + shrunk_offset(state.mean - goal.mean, state.count, goal.scale)
    stretch = Linear(stretching(state, goal, match), goal.mean)
    return stretch.after(Linear.shift(-centre))


def shrunk_offset(offset: Array, count: float, scale: Array) -> Array:
    """The part of a difference of means, from `count` rows, that is not sampling noise."""
    return scale * _shrunk(offset / scale, 1 / count)


def stretching(state: Shape, goal: Shape, match: Match) -> Array:
    """The weights of the map. For a covariance it is optimal transport, which moves rows least."""
    n, m, scale = state.count, len(goal.mean), goal.scale
    if match == "means" or n < 3:
        return np.ones(m)
    wanted = goal.covariance / np.outer(scale, scale)
    own = state.covariance / np.outer(scale, scale)
    # One more row, with the goal's variance, keeps a constant column's ratio above zero.
    ratios = np.where(wanted.diagonal() > 0.5, (n * np.maximum(own.diagonal(), 0) + 1) / n, 1)
    factors = np.exp(-_shrunk(np.log(ratios), 2 / (n - 1)) / 2)
    if match == "scales":
        return factors
    own = own * np.outer(factors, factors)
    pull = m / (n + m)
    own = (1 - pull) * own + pull * wanted + _RIDGE * np.eye(m)
    root = power(wanted + _RIDGE * np.eye(m), 0.5)
    transport = root @ power(root @ own @ root, -0.5) @ root
    return (factors / scale)[:, None] * transport * scale


def _shrunk(differences: Array, noise: float) -> Array:
    """James–Stein shrinkage of all columns together. One far above the noise is shrunk less."""
    squares = differences**2
    alone = squares - noise * (1 + 2 * np.log(len(squares)))
    signal = np.maximum(max(squares.mean() - noise, 0), alone)
    return differences * signal / (signal + noise)
