"""The directions worth ranking: those that are not null, cut to a rank on request."""

from __future__ import annotations

from dataclasses import dataclass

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
    """(features, rank). It whitens the total covariance."""
    null: Null
    rounding: Array
    """Per feature: the variance that rounding alone may add to or take from it."""


def product_tolerance(eps: float, largest: float, width: int) -> float:
    """The rounding error in eigenvalues of a correlation matrix formed at precision `eps`.

    Errors in the products scale with the matrix's norm, or add like noise across its width.
    The eigensolver adds its own, in float64.
    """
    return 2 * eps * max(largest, width**0.5) + width * EPS * largest


def find_subspace(total: Moments, rank: int | None) -> Subspace:
    """Decide on the correlation matrix, so that the features' units do not matter."""
    covariance, mean = total.covariance, total.mean
    variance = np.maximum(covariance.diagonal(), 0)
    quantisation = total.input_eps**2 * (variance + mean**2)
    varying = variance > quantisation
    if not varying.any():
        raise DataError("Every feature is constant, so there is nothing to learn from.")
    live, constant = np.flatnonzero(varying), tuple(np.flatnonzero(~varying).tolist())
    if constant:
        covariance = covariance[np.ix_(live, live)]
    width, scale = len(live), np.sqrt(variance[live])

    def spread_out(basis: Array, null: Null, tolerance: float) -> Subspace:
        full = np.zeros((len(variance), basis.shape[1]))
        full[live] = basis
        return Subspace(full, null, tolerance * variance + quantisation)

    correlation = covariance / scale / scale[:, None]
    if rank is not None and rank < width:
        from scipy.linalg import eigh

        values, vectors = eigh(covariance, subset_by_index=(width - rank, width - 1))
        largest = float(np.abs(correlation).sum(axis=1).max())  # at least its top eigenvalue
        tolerance = product_tolerance(total.product_eps, largest, width)
        doubt = (tolerance * variance[live] + quantisation[live]) @ vectors**2
        # With every leading axis clear of rounding, the cut removes all null directions anyway.
        if values[0] > 1e-9 * values[-1] and np.all(values > 10 * doubt):
            return spread_out((vectors / np.sqrt(values))[:, ::-1], Null(constant), tolerance)

    values, vectors = np.linalg.eigh(correlation)
    tolerance = product_tolerance(total.product_eps, values[-1], width)
    real = values > tolerance + (quantisation[live] / variance[live]) @ vectors**2
    involved = np.sum(vectors[:, ~real] ** 2, axis=1)
    collinear = live[involved > 0.01 * involved.max()]
    null = Null(constant, int(np.sum(~real)), tuple(collinear.tolist()))
    values, vectors = values[real][::-1], vectors[:, real][:, ::-1]
    if rank is None or rank >= len(values):
        return spread_out(vectors / np.sqrt(values) / scale[:, None], null, tolerance)
    # The SVD of a factor resolves principal axes far smaller than the covariance's own can.
    axes, lengths, _ = np.linalg.svd(scale[:, None] * vectors * np.sqrt(values), False)
    return spread_out(axes[:, :rank] / lengths[:rank], null, tolerance)
