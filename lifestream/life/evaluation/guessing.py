"""How well a state's rows can be told from those of other states, given their targets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lifestream.core.arrays import Array, symmetric

FEWEST_ROWS = 8
_RIDGE = 1e-7


def whiten(basis: Array, covariance: Array) -> Array:
    """Directions of unit covariance, of which the first `k` span the first `k` of `basis`.

    `basis` must be scaled to about unit total variance, since a ridge is added on that scale.
    """
    from scipy.linalg import solve_triangular

    inner = symmetric(basis.T @ covariance @ basis) + _RIDGE * np.eye(basis.shape[1])
    try:
        root = np.linalg.cholesky(inner)
    except np.linalg.LinAlgError:  # rounding, in a direction that has no variance left
        root = np.linalg.cholesky(inner - 2 * np.linalg.eigvalsh(inner)[0] * np.eye(len(inner)))
    return solve_triangular(root, basis.T, lower=True, check_finite=False).T


def guess(sides: Sequence[tuple[Array, Array]], ks: Sequence[int]) -> Array:
    """The accuracy of a quadratic discriminant between two sides, from their first k features.

    Each side is whitened residuals and their design, with as many rows as the other, so chance is
    one half. Half of the rows fit the discriminant and the rest score it; then the halves swap.
    """
    from scipy.linalg import solve_triangular

    last, right = np.array(ks) - 1, []
    for learn, test in ((np.s_[::2], np.s_[1::2]), (np.s_[1::2], np.s_[::2])):
        z, design = (np.vstack([side[part][test] for side in sides]) for part in (0, 1))
        surprise = []
        for residuals, targets in sides:
            effects, root = _gaussian(residuals[learn], targets[learn])
            steps = solve_triangular(root, (z - design @ effects).T, lower=True, check_finite=False)
            # A triangular factor makes the density of the first k features a partial sum.
            terms = steps.T**2 + 2 * np.log(root.diagonal())
            surprise.append(np.cumsum(terms, axis=1)[:, last])
        first = np.arange(len(z)) < len(z) // 2
        right.append((surprise[0] < surprise[1]) == first[:, None])
    return np.vstack(right).mean(axis=0)


def _gaussian(z: Array, design: Array) -> tuple[Array, Array]:
    """Regression effects and the Cholesky factor of the residuals, both shrunk to the pool's."""
    n, width = z.shape
    effects: Any = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ z)
    residuals = z - design @ effects
    covariance = (residuals.T @ residuals + width * np.eye(width)) / (n + width)
    # A state that is astronomically far out in one direction must not break the factorisation.
    covariance[np.diag_indices(width)] *= 1 + 1e-10
    return effects, np.linalg.cholesky(covariance)
