"""Ridge-regularised linear predictors, fitted from moments: a discriminant, or least squares.

The penalty is added to the covariance of the standardised columns, so it is a share of a column's
variance. One Cholesky factor gives the predictor for every number of leading directions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lifestream.core.arrays import Array, symmetric
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample
from lifestream.core.subspace import deviations, product_tolerance, reciprocal
from lifestream.evaluation.metrics import area_under_curve, balanced_accuracy
from lifestream.evaluation.rows import positions

_MOST_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class Predictors:
    """Several linear predictors of one target, which are scored together.

    The outputs of predictor `i` are `(x − origin) @ weights[:, span] @ loadings[span]` plus its
    intercepts, where `span` is `spans[i]`. If `nested`, those of the earlier spans are added.
    """

    origin: Array
    weights: Array
    loadings: Array
    spans: tuple[slice, ...]
    nested: bool
    intercepts: Array
    """(predictors, outputs). The outputs are the targets, or the classes' log-likelihoods."""
    classes: tuple[str, ...]
    spread: Array
    """The share of each class among the learning rows, or the variance of each target."""

    def shifted(self, offset: Array) -> Predictors:
        return replace(self, origin=self.origin + offset)

    def score(self, moments: Moments, rows: Sample | None, metrics: Sequence[str]) -> Array:
        """(metrics, predictors) for one state. Classes need `rows`, and numbers only `moments`."""
        if not self.classes or rows is None:
            return self._explained(moments)[None]
        step = max(_MOST_VALUES // self.intercepts.size, 1)
        blocks = [self._classify(rows.features[i : i + step]) for i in range(0, len(rows), step)]
        likeliest, even, margins = (np.hstack(part) for part in zip(*blocks, strict=True))
        # A class that was never seen has the place -1, and so is always missed.
        truth, found = positions(rows.labels, self.classes), []
        for metric in metrics:
            if metric == "accuracy":
                found.append(np.mean(likeliest == truth, axis=1))
            elif metric == "balanced_accuracy":
                found.append(
                    balanced_accuracy(even == truth, positions(rows.labels, moments.classes))
                )
            else:
                found.append(area_under_curve(margins, truth == len(self.classes) - 1))
        return np.array(found)

    def _classify(self, features: Array) -> tuple[Array, Array, Array]:
        """The class under the learning shares and under even ones, and the last one's margin."""
        z = (features - self.origin) @ self.weights
        logits = self._outputs(z) + self.intercepts[:, None]
        even = logits.argmax(axis=2)
        logits += np.log(self.spread)
        return logits.argmax(axis=2), even, logits[..., -1] - logits[..., 0]

    def _explained(self, moments: Moments) -> Array:
        """`1 − mean squared error / learning variance`, over all the state's rows.

        The state's own variance would make the score of a narrow state arbitrarily bad.
        """
        m, covariance, mean = moments.n_features, moments.covariance, moments.mean
        slopes = self._outputs(self.weights)
        bias = (mean[:m] - self.origin) @ slopes + self.intercepts - mean[m:]
        spread = np.sum(slopes * (covariance[:m, :m] @ slopes - 2 * covariance[:m, m:]), axis=1)
        return 1 - np.mean((spread + covariance.diagonal()[m:] + bias**2) / self.spread, axis=1)

    def _outputs(self, z: Array) -> Array:
        terms = np.stack([z[:, span] @ self.loadings[span] for span in self.spans])
        return np.cumsum(terms, axis=0, out=terms) if self.nested else terms


@dataclass(frozen=True, eq=False)
class Regression:
    """The normal equations of the learning rows, in standardised columns."""

    pooled: Moments
    scale: Array
    covariance: Array
    """Within classes, or in total for a numeric target."""
    effects: Array
    """(features, outputs): the class means, or the covariances with the targets."""

    @classmethod
    def of(cls, pooled: Moments) -> Regression | None:
        """None if a numeric target does not vary."""
        m, mean, scale = pooled.n_features, pooled.mean, deviations(pooled.marginal())
        covariance, factors = pooled.scatter / pooled.count, reciprocal(scale)[:, None]
        if np.any(covariance.diagonal()[m:] <= (1e-12 * mean[m:]) ** 2):
            return None
        effects = (pooled.means - mean).T if pooled.classes else covariance[:m, m:]
        return cls(pooled, scale, covariance[:m, :m] * factors * factors.T, effects * factors)

    def by_penalty(self, penalties: Sequence[float]) -> Predictors:
        """A predictor from all the columns for each penalty, and last the constant one."""
        from scipy.linalg import cho_solve

        solved = [
            cho_solve(
                (self._root(self.covariance, penalty), True), self.effects, check_finite=False
            )
            for penalty in penalties
        ]
        width = self.effects.shape[1]
        spans = [slice(i * width, (i + 1) * width) for i in range(len(solved))]
        lengths = [*(np.sum(own * self.effects, axis=0) for own in solved), np.zeros(width)]
        loadings = np.tile(np.eye(width), (len(solved), 1))
        return self._predictors(np.hstack(solved), loadings, [*spans, slice(0)], False, lengths)

    def by_k(self, filters: Array, ks: Sequence[int], penalty: float) -> Predictors:
        """A predictor for each k, from an orthonormal basis of the first k `filters`."""
        from scipy.linalg import solve_triangular

        basis = np.linalg.qr(filters[:, : max(ks)] * self.scale[:, None])[0]
        root = self._root(symmetric(basis.T @ self.covariance @ basis), penalty)
        weights = solve_triangular(root, basis.T, lower=True, check_finite=False).T
        loadings = weights.T @ self.effects
        spans = [slice(*ends) for ends in pairwise([0, *ks])]
        lengths = [np.sum(loadings[:k] ** 2, axis=0) for k in ks]
        return self._predictors(weights, loadings, spans, True, lengths)

    def _root(self, covariance: Array, penalty: float) -> Array:
        # Rounding can leave an eigenvalue just below zero, which the least penalty must outweigh.
        largest = float(np.linalg.norm(covariance))
        rounding = product_tolerance(self.pooled.product_eps, largest, len(covariance))
        penalised: Array = covariance + (penalty + rounding) * np.eye(len(covariance))
        return np.asarray(np.linalg.cholesky(penalised), float)

    def _predictors(
        self,
        weights: Array,
        loadings: Array,
        spans: list[slice],
        nested: bool,
        lengths: list[Array],
    ) -> Predictors:
        pooled, m = self.pooled, len(self.scale)
        if pooled.classes:
            intercepts, spread = -np.array(lengths) / 2, pooled.counts / pooled.count
        else:
            intercepts = np.tile(pooled.mean[m:], (len(spans), 1))
            spread = pooled.scatter.diagonal()[m:] / pooled.count
        weights = weights * reciprocal(self.scale)[:, None]
        return Predictors(
            pooled.mean[:m],
            weights,
            loadings,
            tuple(spans),
            nested,
            intercepts,
            pooled.classes,
            spread,
        )
