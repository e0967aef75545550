"""The directions worth ranking: those that are not null, cut to a rank on request."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lifestream.core.arrays import EPS, Array
from lifestream.core.errors import DataError
from lifestream.core.moments import Moments


@dataclass(frozen=True)
class Null:
    """What was dropped because it does not vary."""

    constant: tuple[int, ...] = ()
    """Features that are constant."""
    directions: int = 0
    """How many further directions are constant combinations of features."""
    collinear: tuple[int, ...] = ()
    """The features in those combinations."""


@dataclass(frozen=True, eq=False)
class Subspace:
    basis: Array
    """(features, rank). Principal axes, largest first, which whiten the total covariance."""
    variances: Array
    """Of each axis: in the features' own units if a rank was given, and otherwise standardised."""
    null: Null
    rounding: Array
    """Per feature: the variance that rounding alone may add to or take from it."""

    def leading(self, rank: int) -> Subspace:
        return replace(self, basis=self.basis[:, :rank], variances=self.variances[:rank])


def product_tolerance(eps: float, largest: float, width: int) -> float:
    """The rounding error in eigenvalues of a correlation matrix formed at precision `eps`.

    Errors in the products scale with the matrix's norm, or add like noise across its width.
    The eigensolver adds its own, in float64.
    """
    return 2 * eps * max(largest, width**0.5) + width * EPS * largest


def deviations(total: Moments) -> Array:
    """Each feature's standard deviation, or 0 where it is constant but for rounding."""
    variance = np.maximum(total.covariance.diagonal(), 0)
    return np.sqrt(variance) * (variance > total.input_eps**2 * (variance + total.mean**2))


def reciprocal(scale: Array) -> Array:
    """The factors that standardise features with these deviations, and silence constant ones."""
    return 1 / np.where(scale > 0, scale, np.inf)


def nearest_to_columns(filters: Array, scale: Array) -> Array:
    """Filters with the same span that are orthonormal in standardised columns.

    Of all such bases it gives the one nearest to the columns that the span holds best, so a
    column that has no part in what was dropped passes through unmixed.
    """
    from scipy.linalg import qr

    basis = np.linalg.qr(filters * scale[:, None])[0]
    columns = np.sort(qr(basis.T, mode="r", pivoting=True)[1][: basis.shape[1]])
    left, _, right = np.linalg.svd(basis[columns])
    return basis @ (left @ right).T * reciprocal(scale)[:, None]


def find_subspace(total: Moments, rank: int | None) -> Subspace:
    """Decide on the correlation matrix, so that the features' units do not matter."""
    covariance, mean = total.covariance, total.mean
    variance = np.maximum(covariance.diagonal(), 0)
    quantisation = total.input_eps**2 * (variance + mean**2)
    varying = deviations(total) > 0
    if not varying.any():
        raise DataError("Every feature is constant, so there is nothing to learn from.")
    live, constant = np.flatnonzero(varying), tuple(np.flatnonzero(~varying).tolist())
    if constant:
        covariance = covariance[np.ix_(live, live)]
    width, scale = len(live), np.sqrt(variance[live])

    def spread_out(basis: Array, sizes: Array, null: Null, tolerance: float) -> Subspace:
        full = np.zeros((len(variance), basis.shape[1]))
        full[live] = basis
        return Subspace(full, sizes, null, tolerance * variance + quantisation)

    correlation = covariance / scale / scale[:, None]
    if rank is not None and rank < width:
        from scipy.linalg import eigh

        values, vectors = eigh(covariance, subset_by_index=(width - rank, width - 1))
        largest = float(np.abs(correlation).sum(axis=1).max())  # at least its top eigenvalue
        tolerance = product_tolerance(total.product_eps, largest, width)
        doubt = (tolerance * variance[live] + quantisation[live]) @ vectors**2
        # With every leading axis clear of rounding, the cut removes all null directions anyway.
        if values[0] > 1e-9 * values[-1] and np.all(values > 10 * doubt):
            basis = (vectors / np.sqrt(values))[:, ::-1]
            return spread_out(basis, values[::-1], Null(constant), tolerance)

    values, vectors = np.linalg.eigh(correlation)
    tolerance = product_tolerance(total.product_eps, values[-1], width)
    real = values > tolerance + (quantisation[live] / variance[live]) @ vectors**2
    involved = np.sum(vectors[:, ~real] ** 2, axis=1)
    collinear = live[involved > 0.01 * involved.max()]
    null = Null(constant, int(np.sum(~real)), tuple(collinear.tolist()))
    values, vectors = values[real][::-1], vectors[:, real][:, ::-1]
    if rank is None or rank > len(variance):
        return spread_out(vectors / np.sqrt(values) / scale[:, None], values, null, tolerance)
    # The SVD of a factor resolves principal axes far smaller than the covariance's own can.
    axes, lengths, _ = np.linalg.svd(scale[:, None] * vectors * np.sqrt(values), False)
    return spread_out(axes[:, :rank] / lengths[:rank], lengths[:rank] ** 2, null, tolerance)
