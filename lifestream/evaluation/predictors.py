"""Linear predictors of the target, fitted from moments for every k at once.

In whitened coordinates each direction adds its own term to a linear discriminant or to a
least-squares fit, so the predictor for `k` features is a partial sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample
from lifestream.evaluation.rows import positions, whiten


@dataclass(frozen=True, eq=False)
class Discriminant:
    """Linear discriminant analysis."""

    classes: tuple[str, ...]
    log_shares: Array
    weights: Array
    """(features, directions), whitening the covariance within classes."""
    centres: Array
    """(classes, directions)."""

    def score(self, moments: Moments, rows: Sample, origin: Array, ks: Sequence[int]) -> Array:
        """The accuracy on `rows` for each k. A class that was never seen is always missed."""
        centred, truth = rows.features - origin, positions(rows.labels, self.classes)
        logits, found = np.tile(self.log_shares, (len(rows), 1)), []
        for start, stop in pairwise([0, *ks]):
            centres = self.centres[:, start:stop]
            logits += np.linalg.multi_dot([centred, self.weights[:, start:stop], centres.T])
            logits -= np.sum(centres**2, axis=1) / 2
            found.append(np.mean(logits.argmax(axis=1) == truth))
        return np.array(found)


@dataclass(frozen=True, eq=False)
class LeastSquares:
    mean: Array
    variance: Array
    """Of each target among the learning rows."""
    weights: Array
    """(features, directions), whitening the total covariance."""
    slopes: Array
    """(directions, targets)."""

    def score(self, moments: Moments, rows: Sample, origin: Array, ks: Sequence[int]) -> Array:
        """`1 − mean squared error / learning variance` for each k, over all the state's rows.

        The state's own variance would make the score of a narrow state arbitrarily bad.
        """
        offset, covariance = moments.mean - np.append(origin, self.mean), moments.covariance
        errors = np.vstack([np.zeros((len(origin), len(self.mean))), -np.eye(len(self.mean))])
        found = []
        for start, stop in pairwise([0, *ks]):
            errors[: len(origin)] += self.weights[:, start:stop] @ self.slopes[start:stop]
            squared = np.sum(errors * (covariance @ errors), axis=0) + (offset @ errors) ** 2
            found.append(1 - np.mean(squared / self.variance))
        return np.array(found)


Predictor = Discriminant | LeastSquares


def fit_predictor(pooled: Moments, basis: Array) -> Predictor | None:
    """A predictor from `(x − pooled mean) @ basis`. None if the target does not vary."""
    m, mean = pooled.n_features, pooled.mean
    if pooled.classes:
        weights = whiten(basis, pooled.scatter / pooled.count)
        shares = pooled.counts / pooled.count
        return Discriminant(
            pooled.classes, np.log(shares), weights, (pooled.means - mean) @ weights
        )
    covariance = pooled.covariance
    if np.any(covariance.diagonal()[m:] <= (1e-12 * mean[m:]) ** 2):
        return None
    weights = whiten(basis, covariance[:m, :m])
    return LeastSquares(
        mean[m:], covariance.diagonal()[m:], weights, weights.T @ covariance[:m, m:]
    )
