"""Following the classes into a new state, by expectation–maximisation on its unlabelled rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from lifestream.adapt.linear import Linear, power
from lifestream.core.arrays import Array, axes
from lifestream.heldout.metrics import log_shares
from lifestream.heldout.ridge import Ridge

_MOST_AXES = 128
_ROUNDS = 10
_TRUST = 0.5
"""The weight of what was learned, against the new state's own means and covariance."""


@dataclass(frozen=True, eq=False)
class ClassModel:
    """Gaussian classes with one covariance, on axes along which that covariance is `I`."""

    basis: Array = axes("feature", "axis")
    centres: Array = axes("class", "axis")
    shares: Array = axes("class")
    ridge: Array = axes("axis", "axis_2")
    """The part of the covariance that is the penalty."""

    @classmethod
    def of(cls, path: Ridge, ridge: float, head: Linear) -> ClassModel:
        """Wide rows are seen on the axes that tell classes apart, and on the largest others."""
        values, vectors = path.spectrum
        basis = vectors
        if len(basis) > _MOST_AXES:
            separating = np.hstack([head.weights, path.effects])[:, :_MOST_AXES]
            spanned, sizes, _ = np.linalg.svd(separating, full_matrices=False)
            wanted = np.hstack([spanned[:, sizes > 1e-8 * sizes[0]], basis[:, ::-1]])
            basis = np.linalg.qr(wanted[:, :_MOST_AXES])[0]
        turned = vectors.T @ basis
        basis = basis @ power(turned.T * (values + ridge) @ turned, -0.5)
        return cls(
            basis, path.effects.T @ basis, np.array(path.task.shares), ridge * basis.T @ basis
        )

    def follow(self, rows: Array, logits: Array, *, free: bool) -> Linear:
        """A discriminant for these rows, starting from a head's `logits` of them.

        Each round moves the class means and the covariance part of the way to those of the rows
        as last labelled. The classes' shares are estimated too if `free`.
        """
        n, origin = len(rows), rows.mean(axis=0)
        Z = (rows - origin) @ self.basis
        eye, known = np.eye(Z.shape[1]), self.shares > 0
        own = (1 - _TRUST) * n / (n + len(eye))
        inverse = np.linalg.inv(own * (Z.T @ Z / n + self.ridge) + (1 - own) * eye)
        for _ in range(_ROUNDS // 2 if free else _ROUNDS):
            posterior = softmax(logits, axis=1)
            counts = posterior.sum(axis=0) + 1e-9
            found = posterior.T @ Z / counts[:, None]
            expected = self.centres - counts @ self.centres / n
            step = counts / (counts + _TRUST * n * self.shares + 2)
            centres = (expected + step[:, None] * (found - expected)).T
            # Woodbury: the covariance within classes is the total, less that between them.
            between = found.T * np.sqrt(own * counts / n)
            solved = inverse @ between
            inner = np.eye(len(counts)) - between.T @ solved
            weights = inverse @ centres + solved @ np.linalg.solve(inner, solved.T @ centres)
            shares = _smoothed(counts, self.shares) * known if free else self.shares
            bias = log_shares(shares) - np.sum(centres * weights, axis=0) / 2
            logits = Z @ weights + bias
        return Linear(self.basis @ weights, bias - origin @ self.basis @ weights)

    def signs(self, rows: Array, logits: Array) -> Array:
        """Four numbers that are large or small when a state's mix of classes is unusual.

        Two say how far the predicted shares are from the usual ones, before and after following
        the classes. Two say how widely the rows spread among the classes, wherever they lie.
        """
        followed = self.follow(rows, logits, free=True)(rows)
        counts = [np.bincount(L.argmax(axis=1), minlength=L.shape[1]) for L in (logits, followed)]
        distances = [np.abs(count / len(rows) - self.shares).sum() / 2 for count in counts]
        span = np.linalg.svd(self.centres, full_matrices=False)[2][: max(len(self.centres) - 1, 1)]
        Z = (rows - rows.mean(axis=0)) @ self.basis @ span.T
        spread = 1 + np.linalg.eigvalsh(Z.T @ Z / len(Z))
        return np.array([*distances, np.log(spread).mean(), np.log(spread.mean())])


def share_shift(logits: Array, shares: Array) -> Array:
    """What to add to logits for the classes' shares among these rows (Saerens et al., 2002)."""
    shift = np.zeros(len(shares))
    for _ in range(2 * _ROUNDS):
        counts = softmax(logits + shift, axis=1).sum(axis=0)
        shift = log_shares(_smoothed(counts, shares) * (shares > 0)) - log_shares(shares)
    return shift


def _smoothed(counts: Array, shares: Array) -> Array:
    """The shares of these counts, drawn towards the usual ones as the class means are.

    Where classes overlap, an offset of the state looks just like a change of shares, however many
    rows there are. A prior that did not grow with the rows would let one class take them all.
    """
    prior = len(shares) + _TRUST * counts.sum()
    return (counts + prior * shares) / (counts.sum() + prior)
