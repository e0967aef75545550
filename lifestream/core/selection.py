"""Choosing k: which eigenvalues could be sampling noise alone."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.pool import Pool
from lifestream.core.states import Summary

FLOOR_MARGIN = 1.5
_KURTOSIS_ROWS = 1024


def kurtosis(pool: Pool, summary: Summary, root: Array) -> float:
    """Mardia's kurtosis of a state over its Gaussian value; 1 where there is no sample.

    `root` is the state's `H′ₗ^-½`. Heavy tails make covariances noisier by about this factor.
    """
    sample, moments = summary.sample, summary.moments
    if sample is None or len(sample) < 8:
        return 1.0
    sample, m = sample[:_KURTOSIS_ROWS], moments.n_features
    if pool.embedder.classes and sample.labels is not None:
        cell = {name: i for i, name in enumerate(moments.classes)}
        residuals = sample.features - moments.means[[cell[name] for name in sample.labels]]
    else:
        residuals = sample.features - moments.mean[:m]
        if pool.embedder.conditional and sample.targets is not None:
            covariance = moments.covariance
            slope = np.linalg.lstsq(covariance[m:, m:], covariance[m:, :m])[0]
            residuals -= (sample.targets - moments.mean[m:]) @ slope
    distances = np.sum((residuals @ pool.whitener.T @ root) ** 2, axis=1)
    if not distances.any():
        return 1.0
    return float(np.mean(distances**2) / np.mean(distances) ** 2 / (1 + 2 / pool.rank))


def noise_floor(
    pool: Pool,
    priors: Mapping[str, float],
    rows: Mapping[str, int],
    support: Mapping[str, Array],
    kappa: float,
) -> float:
    """About the largest `λ − 1` that sampling noise gives a state-independent direction."""
    r = pool.rank
    weight = np.array([p * (1 - p) for p in priors.values()])
    noise = np.array([(1 - pool.alpha(rows[s])) ** 2 * (r + 1) / rows[s] for s in priors])
    c = weight * noise
    t = weight[:, None] / np.array([support[s] for s in priors])
    of_covariances = (np.sqrt(c.sum()) + np.sqrt(c.max())) ** 2
    of_means = (np.sqrt(t.sum()) + np.sqrt(r * t.max())) ** 2
    return float(max(kappa, 1.0) * of_covariances + 2 * of_means)


def count_independent(eigenvalues: Array, floor: float) -> int:
    return int(np.sum(eigenvalues - 1 < FLOOR_MARGIN * floor))


def widest_gap(eigenvalues: Array) -> int:
    """The k after which dependence grows by the largest factor. All must exceed 1."""
    if len(eigenvalues) == 1:
        return 1
    return int(np.argmax(np.diff(np.log(eigenvalues - 1)))) + 1
