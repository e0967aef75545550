"""A mixture of round Gaussians, whose components are the cells of several channels."""

from __future__ import annotations

import numpy as np

from lifestream.hmm.cells import N_CELLS
from lifestream.hmm.chunks import Floats

_LEAST_CELL_ROWS = 5
"""No cell is placed on fewer rows, so that no centre gives a row away."""
ROWS_PER_CELL = 15
_PLACING_ROWS = 30_000
_ITERATIONS = 10
LEAST_VARIANCE = 1e-4
"""Of a cell, or of a direction among the standardised channels."""
_FINEST = 0.03
"""Added to each cell's variance, as a share of the variance from one row to the next. Finer cells
spend the regimes on faint differences between quiet stretches."""


def fit_mixture(points: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the centres, variances and shares, by expectation–maximisation from k-means."""
    from sklearn.cluster import KMeans  # slow to import, and most commands do without

    least = LEAST_VARIANCE + _FINEST * np.mean(np.diff(points, axis=0) ** 2) / 2
    if len(points) > _PLACING_ROWS:
        points = np.random.default_rng(0).choice(points, _PLACING_ROWS, replace=False)
    rows, width = points.shape
    # On the rows as they are, k-means would spend most of the cells on a heavy tail.
    norms = np.linalg.norm(points - np.median(points, axis=0), axis=1, keepdims=True) + 1e-6
    drawn_in = (points - np.median(points, axis=0)) * np.arcsinh(norms) / norms
    size = min(N_CELLS, rows // ROWS_PER_CELL, len(np.unique(drawn_in.round(6), axis=0)))
    labels = KMeans(size, n_init=1, max_iter=20, random_state=0).fit_predict(drawn_in)
    weights = np.eye(size)[labels]
    for _ in range(_ITERATIONS):
        weights = weights[:, weights.sum(axis=0) >= _LEAST_CELL_ROWS]
        counts = weights.sum(axis=0)
        centres = weights.T @ points / counts[:, None]
        variances = weights.T @ np.sum(points**2, axis=1) / counts - np.sum(centres**2, axis=1)
        variances, shares = variances / width + least, counts / counts.sum()
        weights = log_joint(points, centres, np.outer(variances, np.ones(width)), shares)
        to_probabilities(weights)
    return centres, variances, shares


def log_joint(points: Floats, centres: Floats, variances: Floats, shares: Floats) -> Floats:
    """Return log P(cell) + log p(point | cell), less the constant in 2π."""
    constants = np.log(shares) - np.sum(centres**2 / variances + np.log(variances), axis=1) / 2
    terms = np.column_stack([points, points**2, np.ones(len(points))])
    return terms @ np.column_stack([centres / variances, -0.5 / variances, constants]).T


def to_probabilities(joint: Floats) -> Floats:
    """Turn each row of logarithms into probabilities, in place, and return the log of its sum."""
    most = joint.max(axis=1, keepdims=True)
    joint -= most
    np.exp(np.maximum(joint, -60, out=joint), out=joint)
    total = joint.sum(axis=1, keepdims=True)
    joint /= total
    return (most + np.log(total))[:, 0]
