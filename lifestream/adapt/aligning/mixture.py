"""Types of rows that states share, such as cell types, and where they lie in one state.

The model is a Gaussian mixture with one covariance. Each state has its own shares of the
components, an offset, and a further shrunk offset for each component. Components with no clear
valley between them are one type. As shares are free, another mix of types is not taken for an
offset.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import softmax

from lifestream.adapt.linear import Linear
from lifestream.core.arrays import Array, Rows

PRIOR_ROWS = 5
"""A component's own offset is shrunk as if it had this many more rows with none."""
TEMPERATURE = 1.5
"""Softer memberships let needless components fall together, and keep the map smooth."""
_ROUNDS = 15
_NEAR = 0.7
"""A share of the gap between types. Farther from all of them, rows are of a type not yet seen."""


@dataclass(frozen=True, eq=False)
class Placing:
    """Where the components lie in one state, and which of its rows belong to each."""

    offset: Array
    centres: Array
    counts: Array
    weights: Array
    """(rows, components). Rows of a type not yet seen have none."""

    @property
    def membership(self) -> Linear:
        """Logits of the components, from the mixture's axes."""
        return membership(self.centres, self.counts)


def membership(centres: Array, counts: Array) -> Linear:
    scores = Linear(centres.T, -np.sum(centres**2, axis=1) / 2).scaled(1 / TEMPERATURE)
    return scores.plus(np.log(counts + 0.01))


@dataclass(frozen=True, eq=False)
class Mixture:
    axes: Linear
    """To leading axes, on which each component has unit covariance."""
    means: Array
    counts: Array
    types: Rows
    """The type of each component."""
    radii: Array
    """The squared distance from its centre that holds most of a component's rows."""

    @cached_property
    def gaps(self) -> Array:
        """From each component to the nearest of another type."""
        distances = np.linalg.norm(self.means[:, None] - self.means, axis=2)
        return np.where(self.types[:, None] != self.types, distances, np.inf).min(axis=1)

    def place(self, U: Array, start: Array) -> Placing:
        """Fit one state's shares and offsets to its rows on the axes, from the offset `start`."""
        offset, centres, counts = start, self.means + start, self.counts
        reach, squares = self.radii + (self.gaps / 2) ** 2, np.sum(U**2, axis=1, keepdims=True)
        for _ in range(_ROUNDS):
            expected = self.means + offset
            near = squares - 2 * U @ expected.T + np.sum(expected**2, axis=1) < reach
            weights = softmax(membership(centres, counts)(U), axis=1) * near
            counts = weights.sum(axis=0)
            sums = weights.T @ U - counts[:, None] * self.means
            offset = (sums.sum(axis=0) + 1e-9 * start) / (counts.sum() + 1e-9)
            own = (sums - counts[:, None] * offset) / (counts + PRIOR_ROWS)[:, None]
            known = np.linalg.norm(own, axis=1) < _NEAR * self.gaps
            centres = self.means + offset + own * known[:, None]
        weights = weights * known
        return Placing(offset, centres, weights.sum(axis=0), weights)

    def is_near(self, placing: Placing) -> bool:
        """Whether the state lies so near the pool that its types could not have been mistaken."""
        if placing.counts.sum() < len(placing.weights) / 2:
            return False
        gap = self.gaps[placing.counts.argmax()]
        return bool(np.linalg.norm(placing.offset) < _NEAR * gap)

    def holds_several(self, counts: Array) -> bool:
        """Whether at least two types have more than a stray few of these rows."""
        by_type = np.bincount(self.types, counts)
        return bool(np.sum(by_type >= max(PRIOR_ROWS, counts.sum() / 50)) > 1)
