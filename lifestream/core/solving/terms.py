"""The third pass over the states: the sum of their terms, which is the expected ratio."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from lifestream.core.arrays import Array, inverse_root, symmetric
from lifestream.core.errors import DataError
from lifestream.core.pool import Pool
from lifestream.core.solving.ratio import ratio_triangle, root_times, tolerance_for
from lifestream.core.solving.selection import kurtosis
from lifestream.core.states import States, Summary
from lifestream.core.triangular import SMALL, add_outer, gram, inverse_factor, mirrored, times
from lifestream.core.wording import listed

_Term = tuple[Array, float]
"""The lower triangle of a state's term, and its kurtosis, both times its prior."""

# Limits within which the terms are summed first, and whitened afterwards.
_LEAST_STATES = 8
_MOST_MEANS = 4
"""Each column of `G` then costs half as much again."""
_LEAST_ALPHA = 1e-4
"""A state that is shrunk this far cannot be singular, which only whitening would show."""
_MOST_INFLATION = 1e4
"""Of any feature's variance, over the part that the others do not explain."""


def expected_ratio(states: States, pool: Pool, priors: Mapping[str, float]) -> tuple[Array, float]:
    """`D` in the pool's whitened coordinates, and the states' mean kurtosis."""
    plain = _Unwhitened.of(pool, states.rows)
    term = partial(plain.term, priors) if plain else partial(_whitened_term, pool, priors)
    terms, kappa, singular = states.total(partial(_unless_singular, term), samples=True)
    if singular:
        raise DataError(
            f"Some direction does not vary within {listed(sorted(singular))} (too few rows, or a "
            "column that is constant there), so its dependence is infinite. "
            "Use shrinkage 'auto' or above 0, or a lower rank."
        )
    D = mirrored(np.asarray(terms, dtype=float))
    return symmetric(pool.colouring.T @ D @ pool.colouring) if plain else D, kappa


def _unless_singular(
    term: Callable[[str, Summary], _Term], name: str, summary: Summary
) -> tuple[Array | float, float, list[str]]:
    """The state's term, or zeros and its name if its covariance cannot be inverted."""
    try:
        return *term(name, summary), []
    except np.linalg.LinAlgError:
        return 0.0, 0.0, [name]


def _whitened_term(pool: Pool, priors: Mapping[str, float], name: str, summary: Summary) -> _Term:
    state, p, eps = pool.standardise(summary.moments), priors[name], summary.moments.product_eps
    block, factor = ratio_triangle(state, tolerance_for(eps))
    # A variance this far below the pool's is rounding error, even where it is the only one.
    if 1 / np.einsum("ij,ij->j", factor, factor).max() < pool.rank * eps * 1e-2:
        raise np.linalg.LinAlgError("the matrix is not positive definite")

    def whiten(rows: Array) -> Array:
        return times(factor, pool.whiten(rows), lower=True, right=True)

    block *= p
    return block, p * kurtosis(pool, summary, whiten, p)


@dataclass(frozen=True, eq=False)
class _Unwhitened:
    """A pool in the features' own coordinates, in which a state's term is `Tᵀ Dₗ T`.

    Whitening a state takes twice the arithmetic of inverting it, so many states are better summed
    as they are.
    """

    pool: Pool
    H: Array
    anchor: Array

    @classmethod
    def of(cls, pool: Pool, rows: Mapping[str, int]) -> _Unwhitened | None:
        """None if whitening each state would be quicker, or more accurate."""
        T, C = pool.whitener, pool.colouring
        if (
            not SMALL <= pool.rank == len(C)
            or pool.ridge.size
            or len(rows) < _LEAST_STATES
            or pool.centre.shape[1] > _MOST_MEANS
            or pool.alpha(max(rows.values())) < _LEAST_ALPHA
            or not np.max(np.sum(C**2, axis=1) * np.sum(T**2, axis=0)) < _MOST_INFLATION
        ):
            return None
        return cls(pool, C @ C.T, C @ pool.anchor @ C.T)

    def term(self, priors: Mapping[str, float], name: str, summary: Summary) -> _Term:
        pool, moments, p = self.pool, summary.moments, priors[name]
        own, alpha, T = pool.embedder(moments), pool.alpha(moments.count), pool.whitener
        H = own.H * (1 - alpha)
        H += alpha * self.anchor
        block = gram(factor := inverse_factor(H))
        G = T @ (own.G - pool.centre)
        shifts = root_times(block, T.T @ G, tolerance_for(moments.product_eps), self.H)
        add_outer(block, T.T @ inverse_root(T @ H @ T.T) @ G if shifts is None else shifts)
        block *= p
        whiten = partial(times, factor, lower=True, right=True)
        return block, p * kurtosis(pool, summary, whiten, p)
