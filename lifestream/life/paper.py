"""The published algorithm to the letter, which `method="paper"` gives for comparison.

It solves the whole of `R = Σ pₗ (Φ̄ : Φₗ)` in the data's own units, where the default solves only
the features' block, whitened. So it has more eigenvectors than there are features, and they are
no basis of them: see `Model.has_basis`.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import numpy as np

from lifestream.algebra import Embedding, ratio
from lifestream.core.arrays import Array, symmetric
from lifestream.core.errors import DataError
from lifestream.core.states import States, Summary
from lifestream.life.pool import Pool


def paper_spectrum(states: States, pool: Pool, priors: Mapping[str, float]) -> tuple[Array, Array]:
    """The eigenvalues of `R`, and the features' part of each eigenvector, whitened by the pool."""
    # Symmetric roots commute with rotations, so any orthonormal basis of the features will do.
    _, triangle = np.linalg.qr(pool.whitener.T)
    unwhiten = np.linalg.inv(triangle.T)
    R = states.total(partial(_term, pool, priors, unwhiten))
    eigenvalues, eigenvectors = np.linalg.eigh(symmetric(R))
    return eigenvalues, unwhiten.T @ eigenvectors[: pool.rank]


def _term(
    pool: Pool, priors: Mapping[str, float], unwhiten: Array, name: str, summary: Summary
) -> Array:
    state = pool.standardise(summary.moments)
    unwhitened = Embedding(unwhiten @ state.H @ unwhiten.T, unwhiten @ state.G)
    pooled = Embedding(unwhiten @ unwhiten.T, np.zeros_like(unwhitened.G))
    try:
        return priors[name] * ratio(pooled, unwhitened).matrix
    except np.linalg.LinAlgError:
        raise DataError(
            "The features' scales differ too much for the paper's method, which works in the "
            "data's own units. Standardise them, or give a lower rank."
        ) from None
