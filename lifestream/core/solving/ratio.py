"""One state's term of the expected ratio, which is most of the solver's work.

`Dₗ = H^-½ (I + G Gᵀ) H^-½` is `H⁻¹` plus the square of `H^-½ G`. A Cholesky factor gives the first
and Lanczos's method the second, together in a fraction of the time of an eigendecomposition.
"""

from __future__ import annotations

import numpy as np

from lifestream.algebra import Embedding
from lifestream.core.arrays import EPS, Array, inverse_root
from lifestream.core.triangular import (
    SMALL,
    add_outer,
    gram,
    inverse_factor,
    mirrored,
    symmetric_operator,
)

_LEAST_STEPS = 48
_TOLERANCE = 1e-13


def tolerance_for(product_eps: float) -> float:
    """How closely to take the root: far below the rounding of the moments themselves."""
    return max(_TOLERANCE, 1e-2 * product_eps)


def ratio_block(state: Embedding) -> Array:
    """`Dₗ` of a standardised state, as a symmetric matrix."""
    return mirrored(ratio_triangle(state)[0])


def ratio_triangle(state: Embedding, tolerance: float = _TOLERANCE) -> tuple[Array, Array]:
    """The lower triangle of `Dₗ`, and a lower triangular `L` with `L H Lᵀ = I`.

    Raises `LinAlgError` unless `H` is positive definite beyond rounding.
    """
    H, G = state.H, state.G
    whitener = inverse_factor(H)
    block = gram(whitener)
    if not block.diagonal().max() * H.diagonal().max() * len(H) * EPS < 1:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    shifts = root_times(block, G, tolerance)
    add_outer(block, inverse_root(H) @ G if shifts is None else shifts)
    return block, whitener


def root_times(
    lower: Array, G: Array, tolerance: float, metric: Array | None = None
) -> Array | None:
    """`(A M)^½ G`, or None if an eigendecomposition would be quicker.

    `lower` and `metric` are the lower triangles of `A` and `M`. By default `M` is the identity.
    """
    most = len(G) // max(G.shape[1], 2)
    if len(G) < SMALL or most < _LEAST_STEPS:
        return None
    found = np.zeros_like(G)
    for j in np.flatnonzero(G.any(axis=0)):
        if (column := _lanczos(lower, metric, G[:, j], most, tolerance)) is None:
            return None
        found[:, j] = column
    return found


def _lanczos(
    lower: Array, metric: Array | None, start: Array, most: int, tolerance: float
) -> Array | None:
    """The root times one vector, within a Krylov space of at most `most` dimensions.

    `A M` is symmetric in the inner product `uᵀ M v`, in which the basis is orthonormal.
    """
    operator = symmetric_operator(lower)
    weigh = np.asarray if metric is None else symmetric_operator(metric)
    (basis, weighted), projected = np.empty((2, most + 1, len(start))), np.zeros((most, most))
    length = np.sqrt(start @ (heavy := weigh(start)))
    basis[0], weighted[0] = start / length, heavy / length
    trial = round(-1.8 * np.log10(tolerance))  # about the steps that a well-shrunk state takes
    for size in range(1, most + 1):
        known, duals, new = basis[:size], weighted[:size], operator(weighted[size - 1])
        projected[size - 1, :size] = overlap = duals @ new
        new -= overlap @ known
        new -= (duals @ new) @ known  # the second pass mends what cancellation left
        left = np.sqrt(abs(new @ (heavy := weigh(new))))
        if (closed := left <= tolerance * overlap[-1]) or size in (trial, most):
            values, vectors = np.linalg.eigh(projected[:size, :size])
            weights = vectors @ (np.sqrt(values.clip(0)) * vectors[0])
            if closed or np.abs(weights[-2:]).max() <= tolerance * np.linalg.norm(weights):
                return np.asarray(length * weights @ known)
            trial += trial // 4
        basis[size], weighted[size] = new / left, heavy / left
    return None
