"""Rows to score on, and what a pool of states expects of them given their target."""

from __future__ import annotations

from dataclasses import dataclass, replace
from zlib import crc32

import numpy as np

from lifestream.core.arrays import Array, symmetric
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample, capacity
from lifestream.core.states import Summary

_RIDGE = 1e-7


def generator(name: str) -> np.random.Generator:
    """Seeded by a state's name, so that results do not depend on which worker has the state."""
    return np.random.default_rng(crc32(name.encode(errors="backslashreplace")))


def has_rows(summary: Summary) -> bool:
    """Whether the sample stands for the whole state, which it does not if some rows had none."""
    moments = summary.moments
    wanted = min(round(moments.count), capacity(moments.n_features))
    return summary.sample is not None and len(summary.sample) >= wanted


def rows_of(name: str, summary: Summary) -> Sample:
    """The state's sample, or else Gaussian rows with its moments."""
    if summary.sample is not None and has_rows(summary):
        return summary.sample
    moments, rng = summary.moments, generator(name)
    m, n = moments.n_features, capacity(moments.n_features)
    scale = np.sqrt(np.maximum(moments.scatter.diagonal(), np.finfo(float).tiny))
    values, vectors = np.linalg.eigh(moments.scatter / scale / scale[:, None])
    factor = scale[:, None] * vectors * np.sqrt(values.clip(0) / moments.count)
    cells = rng.choice(len(moments.counts), n, p=moments.counts / moments.count)
    drawn = moments.means[cells] + rng.standard_normal((n, len(factor))) @ factor.T
    return Sample(
        np.arange(n, dtype=np.uint64),
        drawn[:, :m],
        np.array(moments.classes, object)[cells] if moments.classes else None,
        drawn[:, m:] if moments.n_targets else None,
    )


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


def positions(labels: object, classes: tuple[str, ...]) -> np.ndarray:
    """Each label's place among the classes, or -1."""
    place = {name: i for i, name in enumerate(classes)}
    return np.array([place.get(label, -1) for label in np.asarray(labels)], dtype=int)


@dataclass(frozen=True, eq=False)
class Expectation:
    """The regression of the features on the target: `x ≈ mean + design @ effects`."""

    mean: Array
    effects: Array
    """(classes or targets, features). It has no rows if there is no target."""
    covariance: Array
    """Of the residuals."""
    classes: tuple[str, ...] = ()
    target_mean: Array | None = None
    target_scale: Array | None = None

    @classmethod
    def of(cls, pooled: Moments) -> Expectation:
        m, mean, covariance = pooled.n_features, pooled.mean, pooled.covariance
        if pooled.classes:
            return cls(mean, pooled.means - mean, pooled.scatter / pooled.count, pooled.classes)
        if not pooled.n_targets:
            return cls(mean, np.zeros((0, m)), covariance)
        scale = np.sqrt(np.maximum(covariance.diagonal()[m:], np.finfo(float).tiny))
        cross = covariance[m:, :m] / scale[:, None]
        correlation = covariance[m:, m:] / scale / scale[:, None]
        effects = np.asarray(np.linalg.lstsq(correlation, cross)[0], float)
        return cls(mean[:m], effects, covariance[:m, :m] - cross.T @ effects, (), mean[m:], scale)

    def design(self, rows: Sample) -> Array:
        """Indicators of the classes, or the standardised targets."""
        if self.classes:
            return (positions(rows.labels, self.classes)[:, None] == range(len(self.classes))) * 1.0
        if self.target_mean is not None and self.target_scale is not None:
            return (np.asarray(rows.targets) - self.target_mean) / self.target_scale
        return np.zeros((len(rows), 0))

    def residuals(self, rows: Sample) -> Array:
        return rows.features - self.mean - self.design(rows) @ self.effects

    def residual_moments(self, moments: Moments, weights: Array) -> tuple[Array, Array]:
        """The mean and covariance of `residuals @ weights` over all of a state's rows."""
        centre = self.mean
        if self.classes:
            effects = np.vstack([self.effects, np.zeros_like(centre)])
            own = effects[positions(moments.classes, self.classes)]
            moments = replace(moments, means=moments.means - own)
        elif self.target_mean is not None and self.target_scale is not None:
            slope = self.effects @ weights / self.target_scale[:, None]
            centre, weights = np.append(centre, self.target_mean), np.vstack([weights, -slope])
        else:
            moments = moments.marginal()
        return (moments.mean - centre) @ weights, weights.T @ moments.covariance @ weights
