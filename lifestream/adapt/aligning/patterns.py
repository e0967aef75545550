"""Recognising one state's pattern of clusters in another, whatever the offset between them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lifestream.core.arrays import Array, Rows

_MOST_CLUSTERS, _ROWS_PER_CLUSTER = 8, 10
_MISFIT = 0.5
"""The share of a pattern's variance that a match may leave unexplained."""
_LEVERAGE = 3
"""A matched pattern vouches for an offset of up to this many times its own radius."""


@dataclass(frozen=True, eq=False)
class Pattern:
    centres: Array
    shares: Array

    @classmethod
    def of(cls, rows: Array) -> Pattern:
        k = int(np.clip(len(rows) // _ROWS_PER_CLUSTER, 1, _MOST_CLUSTERS))
        members = np.eye(k)[k_means(rows, k)]
        members = members[:, members.any(axis=0)]
        return cls(members.T @ rows / members.sum(axis=0)[:, None], members.mean(axis=0))

    @property
    def mean(self) -> Array:
        return self.shares @ self.centres

    def within(self, other: Pattern) -> tuple[Array, bool]:
        """Its offset from where it best fits in `other`, and whether that fit proves the offset."""
        gaps = self.centres[:, None] - other.centres
        tried = np.vstack([gaps[self.shares.argmax()], self.mean - other.mean])
        own = np.arange(len(gaps))
        for _ in range(4):  # each cluster goes to the nearest, and the offset follows
            misfits = np.sum((gaps - tried[:, None, None]) ** 2, axis=3)
            tried = self.shares @ gaps[own, misfits.argmin(axis=2)]
        costs = misfits.min(axis=2) @ self.shares
        offset = tried[costs.argmin()]
        variance = self.shares @ np.sum((self.centres - self.mean) ** 2, axis=1)
        fits = costs.min() < _MISFIT * variance
        return offset, bool(fits and offset @ offset < _LEVERAGE**2 * variance)


def k_means(X: Array, k: int) -> Rows:
    """Each row's cluster. There are fewer than `k` if so few rows differ."""
    from sklearn.cluster import KMeans

    k = min(k, len(np.unique(X.round(6), axis=0)))
    return np.asarray(KMeans(k, n_init=1, max_iter=10, random_state=0).fit(X).labels_)
