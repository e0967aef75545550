"""One state's term of the expected ratio, which is most of the reducer's work.

`Dₗ = H^-½ (I + G Gᵀ) H^-½` is `H⁻¹` plus the square of `H^-½ G`. A Cholesky factor gives the first
and a Krylov space the second, together in a fraction of the time of an eigendecomposition.
"""

from __future__ import annotations

import numpy as np

from lifestream.algebra import Embedding
from lifestream.core.arrays import EPS, Array, Rows, inverse_root

_STEPS_PER_TRIAL = 4
_TOLERANCE = 1e-12


def ratio_block(state: Embedding) -> tuple[Array, Array]:
    """`Dₗ` of a standardised state, and a matrix `L` with `L H Lᵀ = I`.

    Raises `LinAlgError` unless `H` is positive definite beyond rounding.
    """
    H, G = state.H, state.G
    whitener = _invert_lower(np.linalg.cholesky(H))
    block = whitener.T @ whitener
    if not block.diagonal().max() * H.diagonal().max() * len(H) * EPS < 1:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    shifts = _krylov_root(H, block, G)
    if shifts is None:
        shifts = inverse_root(H) @ G
    block += np.dot(shifts, shifts.T)
    return block, whitener


def _invert_lower(L: Rows) -> Rows:
    """By halves, since NumPy has no triangular solver and SciPy's holds the GIL."""
    if len(L) <= 64:
        return np.linalg.inv(L)
    half, inverse = len(L) // 2, np.zeros_like(L)
    top = inverse[:half, :half] = _invert_lower(L[:half, :half])
    bottom = inverse[half:, half:] = _invert_lower(L[half:, half:])
    inverse[half:, :half] = -(bottom @ L[half:, :half]) @ top
    return inverse


def _krylov_root(H: Array, inverse: Array, G: Array) -> Array | None:
    """`H^-½ G` within the span of `Hʲ G` for small positive and negative `j`.

    After Druskin and Knizhnerman's extended Krylov subspaces. None if it would not pay.
    """
    size, columns = G.shape
    per_trial, most = 2 * columns * _STEPS_PER_TRIAL, size // 3
    if 4 * per_trial > most:
        return None
    basis = down = np.linalg.qr(G)[0]
    image, found = H @ basis, np.zeros_like(G)
    ahead = image
    while basis.shape[1] + per_trial <= most:
        for _ in range(_STEPS_PER_TRIAL):
            new = np.hstack([ahead, inverse @ down])
            for _ in range(2):  # the second pass mends what cancellation left
                new = np.linalg.qr(new - basis @ (basis.T @ new))[0]
            if np.abs(basis.T @ new).max() > 1e-10:
                return None
            basis, image = np.hstack([basis, new]), np.hstack([image, H @ new])
            ahead, down = image[:, -2 * columns : -columns], new[:, columns:]
        before, found = found, basis @ (inverse_root(basis.T @ image) @ (basis.T @ G))
        if np.linalg.norm(found - before) <= _TOLERANCE * np.linalg.norm(found):
            return found
    return None
