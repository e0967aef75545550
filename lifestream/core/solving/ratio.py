"""One state's term of the expected ratio, which is most of the reducer's work.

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
    symmetric_times,
)

_FIRST_TRIAL = 24
_TOLERANCE = 1e-13


def ratio_block(state: Embedding) -> tuple[Array, Array]:
    """`Dₗ` of a standardised state, and a lower triangular `L` with `L H Lᵀ = I`.

    Raises `LinAlgError` unless `H` is positive definite beyond rounding.
    """
    lower, whitener = ratio_triangle(state)
    return mirrored(lower), whitener


def ratio_triangle(state: Embedding) -> tuple[Array, Array]:
    """As `ratio_block`, with zeros above the diagonal. Their sum is mirrored only once."""
    H, G = state.H, state.G
    whitener = inverse_factor(H)
    block = gram(whitener)
    if not block.diagonal().max() * H.diagonal().max() * len(H) * EPS < 1:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    shifts = _root_times(block, G)
    add_outer(block, inverse_root(H) @ G if shifts is None else shifts)
    return block, whitener


def _root_times(lower: Array, G: Array) -> Array | None:
    """A symmetric matrix's square root times `G`. None if it would not pay."""
    most = len(G) // max(G.shape[1], 2)
    if len(G) < SMALL or most < 2 * _FIRST_TRIAL:
        return None
    found = np.zeros_like(G)
    for j in np.flatnonzero(G.any(axis=0)):
        if (column := _lanczos(lower, G[:, j], most)) is None:
            return None
        found[:, j] = column
    return found


def _lanczos(lower: Array, start: Array, most: int) -> Array | None:
    """The root times one vector, within a Krylov space of at most `most` dimensions."""
    basis, projected = np.empty((most + 1, len(start))), np.zeros((most, most))
    basis[0], trial = start / (length := np.linalg.norm(start)), _FIRST_TRIAL
    for size in range(1, most + 1):
        known, new = basis[:size], symmetric_times(lower, basis[size - 1])
        projected[size - 1, :size] = overlap = known @ new
        new -= overlap @ known
        new -= (known @ new) @ known  # the second pass mends what cancellation left
        left = np.sqrt(new @ new)
        if (closed := left <= _TOLERANCE * overlap[-1]) or size in (trial, most):
            values, vectors = np.linalg.eigh(projected[:size, :size])
            weights = vectors @ (np.sqrt(values.clip(0)) * vectors[0])
            if closed or np.abs(weights[-2:]).max() <= _TOLERANCE * np.linalg.norm(weights):
                return np.asarray(length * weights @ known)
            trial += trial // 3
        basis[size] = new / left
    return None
