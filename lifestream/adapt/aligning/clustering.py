"""Learning the types that states share, and how far each state's offset can be trusted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np
from scipy.special import softmax

from lifestream.adapt.aligning.kinship import alike, groups
from lifestream.adapt.aligning.mixture import PRIOR_ROWS, Mixture, membership
from lifestream.adapt.aligning.patterns import Pattern, k_means
from lifestream.adapt.linear import Linear, power, scales_of
from lifestream.adapt.matching import Shape
from lifestream.core.arrays import Array, Rows

_MOST_AXES, _MOST_COMPONENTS = 32, 16
_ROWS_PER_AXIS, _ROWS_PER_COMPONENT = 10, 30
_ROUNDS = 25
_VALLEY = 4.5
"""Components this many standard deviations apart are of different types."""


@dataclass(frozen=True, eq=False)
class Clustering:
    mixture: Mixture
    offsets: Array
    """(states, axes)."""
    counts: Array
    """(states, components)."""
    memberships: list[Array]
    """Each state's (rows, components)."""
    group: Rows
    """States of one group are known to lie at these offsets from each other."""

    @property
    def shared(self) -> bool:
        """Whether every state has most of its mix of types in common with the pool."""
        by_type = self.counts @ np.eye(len(self.mixture.types))[self.mixture.types]
        shares, pooled = by_type / by_type.sum(axis=1)[:, None], by_type.sum(axis=0) / by_type.sum()
        return bool(np.minimum(shares, pooled).sum(axis=1).min() > 0.5)


def cluster(samples: Sequence[Array], shapes: Sequence[Shape]) -> Clustering | None:
    """The types among these states' rows, or None if there is only one.

    States are first all centred, to see whether they hold types at all. If so, an offset is only
    taken off between states whose patterns of several types match, or whose correlations do.
    The others start from where they are.
    """
    X = np.vstack(samples)
    components = min(_MOST_COMPONENTS, len(X) // _ROWS_PER_COMPONENT)
    if components < 2:
        return None
    axes = _leading_axes(X)
    rows = [axes(sample) for sample in samples]
    means = np.array([own.mean(axis=0) for own in rows])
    first = _fit(rows, means, axes, components, np.zeros(len(rows), int))
    if first is None:
        return None
    several = [first.mixture.holds_several(counts) for counts in first.counts]
    patterns = [Pattern.of(own) for own in rows]
    group, offsets = np.arange(len(rows)), np.zeros_like(means)
    for i, j in permutations(range(len(rows)), 2):
        if group[i] == group[j] or not (several[i] and several[j]):
            continue
        offset, proven = patterns[i].within(patterns[j])
        if proven or alike(shapes[i], shapes[j]):
            offsets[group == group[i]] += offset + offsets[j] - offsets[i]
            group[group == group[i]] = group[j]
    sizes = np.array([len(own) for own in rows])
    for number in np.unique(group):
        offsets[group == number] -= np.average(offsets[group == number], 0, sizes[group == number])
    return _fit(rows, offsets, axes, components, group)


def _leading_axes(X: Array) -> Linear:
    from sklearn.utils.extmath import randomized_svd

    mean = X.mean(axis=0)
    scale = scales_of(mean, np.diag(X.var(axis=0)))
    most = min(_MOST_AXES, max(len(X) // _ROWS_PER_AXIS, 2))
    basis = np.eye(len(mean)) if len(mean) <= most else None
    if basis is None:
        basis = randomized_svd((X - mean) / scale, most, random_state=0)[2].T
    return Linear(basis / scale[:, None], -(mean / scale) @ basis)


def _fit(
    rows: Sequence[Array], offsets: Array, axes: Linear, components: int, group: Rows
) -> Clustering | None:
    start = np.vstack([own - offset for own, offset in zip(rows, offsets, strict=True)])
    labels = np.split(k_means(start, components), np.cumsum([len(own) for own in rows])[:-1])
    memberships = [np.eye(components)[own] for own in labels]
    squares = sum(own.T @ own for own in rows)
    for _ in range(_ROUNDS):
        sizes = sum(weights.sum(axis=0) for weights in memberships)
        memberships = [weights[:, sizes >= PRIOR_ROWS] for weights in memberships]  # no lone rows
        counts = np.array([weights.sum(axis=0) for weights in memberships])
        sums = np.array([w.T @ own for w, own in zip(memberships, rows, strict=True)])
        means, offsets, centres = two_way(sums, counts, offsets)
        cross = np.einsum("ska,skb->ab", sums - counts[..., None] * centres / 2, centres)
        within = (squares - cross - cross.T) / len(start)
        whiten = power(within + 1e-3 * np.diag(start.var(axis=0) + 1e-9), -0.5)
        memberships = [
            softmax(membership(own_centres @ whiten, own_counts)(own @ whiten), axis=1)
            for own, own_centres, own_counts in zip(rows, centres, counts, strict=True)
        ]
    means, totals = means @ whiten, counts.sum(axis=0)
    # Small clusters that were sought in many dimensions lie apart by chance alone.
    chance = 2 * len(whiten) * np.add.outer(1 / totals, 1 / totals)
    close = np.sum((means[:, None] - means) ** 2, axis=2) - chance < _VALLEY**2
    types = groups(len(means), lambda i, j: bool(close[i, j]))
    if np.bincount(types, totals).max() > 0.95 * totals.sum():  # one type, and some outliers
        return None
    nearest = np.concatenate([weights.argmax(axis=1) for weights in memberships])
    residuals = [
        own - c[w.argmax(axis=1)] for own, c, w in zip(rows, centres, memberships, strict=True)
    ]
    distances = np.sum((np.vstack(residuals) @ whiten) ** 2, axis=1)
    radii = [
        np.quantile(np.append(distances[nearest == k], len(whiten)), 0.95)
        for k in range(len(means))
    ]
    mixture = Mixture(
        Linear(whiten, whiten[0] * 0).after(axes), means, totals, types, np.array(radii)
    )
    return Clustering(mixture, offsets @ whiten, counts, memberships, group)


def two_way(sums: Array, counts: Array, offsets: Array) -> tuple[Array, Array, Array]:
    """Components' means, states' offsets, and each state's centres, from sums by both.

    What the sums leave open, as where states share no component, stays as in `offsets`.
    """
    weights = counts[..., None]
    for _ in range(5):
        means = (sums - weights * offsets[:, None]).sum(axis=0) / (weights.sum(axis=0) + 1e-9)
        offsets = (sums - weights * means).sum(axis=1) / (weights.sum(axis=1) + 1e-9)
    expected = means + offsets[:, None]
    return means, offsets, expected + (sums - weights * expected) / (weights + PRIOR_ROWS)
