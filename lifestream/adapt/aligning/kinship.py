"""Whether two states may be taken for one population that a batch effect has moved.

Two states that lie far apart may as well be two kinds of thing, such as two cell types. Moments
cannot prove which, so they are merged only if they overlap, or have the same correlations.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lifestream.adapt.linear import scales_of
from lifestream.core.arrays import Array, Rows, axes

_MOST_COLUMNS = 512
_APART = 7.0
"""Means this many standard deviations apart leave hardly a row near the boundary."""
_SWITCHED = 0.05
"""The share of columns that may be constant in one state only, as a silent gene is."""
_UNLIKE = 0.1
"""The most that two states' correlations may differ, as one minus their cosine."""


@dataclass(frozen=True, eq=False)
class Shape:
    """The mean and covariance of some rows, in a bounded number of evenly spaced columns."""

    count: float
    mean: Array = axes("compared")
    covariance: Array = axes("compared", "compared_2")

    @classmethod
    def of(cls, *states: Array) -> Shape:
        """The covariance is that within these states."""
        rows = [X[:, :: -(-X.shape[1] // _MOST_COLUMNS)] for X in states]
        centred = np.vstack([X - X.mean(axis=0) for X in rows])
        return cls(len(centred), np.vstack(rows).mean(axis=0), centred.T @ centred / len(centred))

    @property
    def scale(self) -> Array:
        return scales_of(self.mean, self.covariance)


def akin(a: Shape, b: Shape) -> bool:
    return _overlapping(a, b) or _alike(a, b)


def _overlapping(a: Shape, b: Shape) -> bool:
    """Whether they overlap along the line between their means, in standardised columns."""
    within = (a.count * a.covariance + b.count * b.covariance) / (a.count + b.count)
    gap = a.mean - b.mean
    variances = within.diagonal() + gap**2 / 4
    line = np.divide(gap, variances, out=np.zeros_like(gap), where=variances > 0)
    noise = (1 / a.count + 1 / b.count) * np.count_nonzero(variances)
    return bool(gap @ line - noise <= _APART * np.sqrt(abs(line @ within @ line)))


def _alike(a: Shape, b: Shape) -> bool:
    """Whether their correlations agree, apart from sampling noise."""
    varies = [shape.covariance.diagonal() / shape.scale**2 > 0.5 for shape in (a, b)]
    if min(a.count, b.count) < 3 or np.mean(varies[0] != varies[1]) > _SWITCHED:
        return False
    varying = np.flatnonzero(varies[0] & varies[1])
    if not (pairs := len(varying) * (len(varying) - 1)):
        return True
    first, second = (
        (s.covariance / np.outer(s.scale, s.scale))[np.ix_(varying, varying)] - np.eye(len(varying))
        for s in (a, b)
    )
    noise = pairs * (1 / (a.count - 1) + 1 / (b.count - 1))
    size = np.sum(first**2 + second**2) - noise
    chance = 4 * noise * (2 / np.sqrt(pairs) + 2 / pairs)
    return bool(np.sum((first - second) ** 2) - noise <= _UNLIKE * max(size, 0) + chance)


def groups(shapes: Sequence[Shape]) -> Rows:
    """The number of each state's group, where any two that are akin join their groups."""
    numbers = np.arange(len(shapes))
    for i, shape in enumerate(shapes):
        for j in range(i):
            if numbers[i] != numbers[j] and akin(shape, shapes[j]):
                numbers[numbers == numbers[i]] = numbers[j]
    return np.unique(numbers, return_inverse=True)[1]
