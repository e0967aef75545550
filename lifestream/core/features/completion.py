"""The moments that a state would have had without its gaps.

Filled with its mean, a column that is empty in one state is constant there, and unrelated to the
target. Both would read as strong dependence on the state. So where states are compared, each
column with gaps is replaced by its best linear predictor from what was observed, plus the variance
that this leaves. That is a linear map of the filled moments and a positive term, so the result is
a true covariance. It is unbiased for a state that is like the others, if gaps fall at random
within the state.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from lifestream.core.arrays import Array, axes, symmetric
from lifestream.core.moments import Moments

MOST_CLASSES = 256
"""With more, the target is not used to predict a gap."""
_RIDGE = 1e-6
_MOST_STEPS, _TOLERANCE = 50, 1e-4


@dataclass(frozen=True, eq=False)
class GapReference:
    """How complete rows vary: the second moments of the features, the target and a constant 1."""

    centre: Array = axes("centred")
    """Taken from the features and numeric targets first. For a feature, it is the fill."""
    products: Array = axes("term", "term_2")
    """A covariance may stand for them, if `centre` is the mean: the constant's are then implied."""
    classes: tuple[str, ...] = ()
    """Each has a term, which is 1 in its rows."""

    def completed(self, moments: Moments, gaps: Array) -> Moments:
        """`gaps` holds, for each pair of features, the share of the rows that lack both."""
        from scipy.linalg import cho_factor, cho_solve

        lacking, m = gaps.diagonal(), len(gaps)
        holed = np.flatnonzero(lacking > 0)
        if not len(holed):
            return moments
        cells, known = self._cells(moments)
        observed = np.outer(known, known).astype(float)
        observed[:m] -= lacking[:, None] * known
        observed[:, :m] -= known[:, None] * lacking
        observed[:m, :m] += gaps

        products = np.pad(self.products, (0, len(known) - len(self.products)))
        products[-1, -1] = 1
        cross, size = products[holed] * observed.diagonal(), products.diagonal()
        gram = observed * products + np.diag(_RIDGE * np.where(size > 0, size, 1))
        weights = cho_solve(cho_factor(gram), cross.T).T
        left = products[np.ix_(holed, holed)] - weights @ cross.T

        used = np.flatnonzero(known[: len(self.centre)])
        means, scatter = moments.means.copy(), moments.scatter.copy()
        means[:, holed] = self.centre[holed] + cells @ weights.T
        scatter[holed] = weights[:, used] @ scatter[used]
        scatter[:, holed] = scatter[:, used] @ weights[:, used].T
        scatter[np.ix_(holed, holed)] += moments.count * left
        return replace(moments, means=means, scatter=symmetric(scatter))

    def products_of(self, moments: Moments) -> Array:
        """The sums of products of the terms, for rows that have them all."""
        cells, width = self._cells(moments)[0], len(self.centre)
        products = (cells.T * moments.counts) @ cells
        products[:width, :width] += moments.scatter
        return products

    def _cells(self, moments: Moments) -> tuple[Array, Array]:
        """The mean of each term in each cell, and which terms these rows have."""
        width, m = len(self.centre), moments.n_features
        cells = np.zeros((len(moments.counts), width + len(self.classes) + 1))
        known = np.ones(cells.shape[1], bool)
        have = width if m + moments.n_targets == width else m
        cells[:, :have], cells[:, -1] = moments.means[:, :have] - self.centre[:have], 1
        known[have:width], known[width:-1] = False, bool(moments.classes)
        if moments.classes and self.classes:
            cells[:, width:-1] = [[label == c for c in self.classes] for label in moments.classes]
        return cells, known


def learn_reference(groups: Sequence[tuple[Moments, Array]], fill: Array) -> GapReference:
    """By expectation-maximisation over groups of rows, each with its filled moments and `gaps`."""
    total = reduce(add, (moments for moments, _ in groups))
    if not total.labelled or len(total.classes) > MOST_CLASSES:
        total, groups = total.marginal(), [(group.marginal(), gaps) for group, gaps in groups]
    centre, m = np.concatenate([fill, total.mean[len(fill) :]]), len(fill)
    reference = GapReference(centre, np.empty((0, 0)), total.classes)
    products = reference.products_of(total) / total.count
    observed = 1 - sum(group.count * gaps.diagonal() for group, gaps in groups) / total.count
    never = observed * total.count < 0.5
    products[range(m), range(m)] /= np.where(never, np.inf, observed)
    for _ in range(_MOST_STEPS):
        reference = replace(reference, products=products)
        whole = (reference.products_of(reference.completed(*group)) for group in groups)
        products = reduce(add, whole) / total.count
        scale = np.sqrt(products.diagonal().clip(0))
        if np.all(np.abs(products - reference.products) <= _TOLERANCE * np.outer(scale, scale)):
            break
    return replace(reference, products=products)
