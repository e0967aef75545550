"""Whether two states may be taken for one population that a batch effect has moved.

Two states that lie far apart may as well be two kinds of thing, such as two cell types. Moments
cannot prove which, so they are merged only if they overlap, or have the same correlations.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lifestream.adapt.matching import Shape
from lifestream.core.arrays import Rows

MOST_COLUMNS = 512
_APART = 6.0
"""Means this many standard deviations apart leave three on either side of the boundary."""
_SWITCHED = 0.05
"""The share of columns that may be constant in one state only, as a silent gene is."""
_UNLIKE = 0.1
"""The most that two states' correlations may differ, as one minus their cosine."""


def narrowed(shape: Shape) -> Shape:
    """Evenly spaced columns, which bounds the cost of comparing many wide states."""
    some = slice(None, None, -(-len(shape.mean) // MOST_COLUMNS))
    return Shape(shape.count, shape.mean[some], shape.covariance[some, some].copy())


def akin(a: Shape, b: Shape) -> bool:
    return overlapping(a, b) or alike(a, b)


def overlapping(a: Shape, b: Shape) -> bool:
    """Whether they overlap along the line between their means, in standardised columns."""
    within = (a.count * a.covariance + b.count * b.covariance) / (a.count + b.count)
    gap = a.mean - b.mean
    variances = within.diagonal() + gap**2 / 4
    line = np.divide(gap, variances, out=np.zeros_like(gap), where=variances > 0)
    noise = (1 / a.count + 1 / b.count) * np.count_nonzero(variances)
    return bool(gap @ line - noise <= _APART * np.sqrt(abs(line @ within @ line)))


def alike(a: Shape, b: Shape) -> bool:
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


def groups(count: int, linked: Callable[[int, int], bool]) -> Rows:
    """The number of each item's group, where links join groups."""
    found = np.arange(count)
    for i in range(count):
        for j in range(i):
            if found[i] != found[j] and linked(i, j):
                found[found == found[i]] = found[j]
    return np.unique(found, return_inverse=True)[1]
