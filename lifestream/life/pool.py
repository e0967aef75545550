"""The second pass over the states: the pool `Φ̄` against which each is standardised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

import numpy as np

from lifestream.algebra import Embedding
from lifestream.core.arrays import Array, axes, outer, symmetric
from lifestream.core.moments import Moments
from lifestream.core.states import States, Summary
from lifestream.core.subspace import Subspace
from lifestream.life.survey import Embedder, Survey
from lifestream.life.triangular import inverse_factor, times

RIDGE = 1e-6
"""The least residual variance of a direction, as a share of its total variance."""


@dataclass(frozen=True, eq=False)
class Pool:
    """The mixture of the (shrunk) learning states, frozen."""

    embedder: Embedder
    shrinkage: float | Literal["auto"]
    mean: Array = axes("feature")
    covariance: Array = axes("feature", "feature_2")
    """The features' total covariance, whatever the mode and the shrinkage."""
    centre: Array = axes("feature", "mean")
    """`Ḡ`, less the embedder's reference."""
    whitener: Array = axes("axis", "feature")
    """`T`, with `T H̄ Tᵀ = I`. A fit makes it upper triangular, which is quicker to apply."""
    colouring: Array = axes("feature", "axis")
    """`H̄ Tᵀ`, which takes whitened coordinates back to the features."""
    anchor: Array = axes("axis", "axis_2")
    """What states are shrunk towards, whitened: the pool as it was before shrinkage."""
    ridge: Array = axes("axis", "ridge")
    """A factor of what is added to every whitened `Hₗ` where the target leaves no noise."""

    @property
    def rank(self) -> int:
        return len(self.whitener)

    def alpha(self, rows: float) -> float:
        """The pool's weight in a shrunk state's covariance. "auto" is `rank / (rows + rank)`."""
        return _alpha(self.shrinkage, self.rank, rows)

    def standardise(self, moments: Moments) -> Embedding:
        """`Φ(H′ₗ, G′ₗ)`: a state, shrunk, in the coordinates where the pool is `Φ(I, 0)`."""
        state, alpha, T = self.embedder(moments), self.alpha(moments.count), self.whitener
        H = self.whiten(times(T, state.H) if self._triangular else T @ state.H)
        H *= 1 - alpha
        H += alpha * self.anchor
        if self.ridge.size:
            H += self.ridge @ self.ridge.T
        return Embedding(H, T @ (state.G - self.centre))

    def whiten(self, rows: Array) -> Array:
        """`rows @ Tᵀ`."""
        T = self.whitener
        return times(T, rows, right=True) if self._triangular else rows @ T.T

    @cached_property
    def _triangular(self) -> bool:
        return not np.tril(self.whitener, -1).any()


def pool_states(
    states: States,
    priors: Mapping[str, float],
    survey: Survey,
    subspace: Subspace,
    shrinkage: float | Literal["auto"],
) -> Pool:
    """`Φ̄ = Σ pₗ Φₗ` over the shrunk states, with its whitener within the `subspace`."""
    basis, total = subspace.basis, survey.total.covariance
    alphas = {name: _alpha(shrinkage, basis.shape[1], n) for name, n in states.rows.items()}
    unshrunk, given_up, centre = states.total(partial(_term, survey.embedder, priors, alphas))
    unshrunk = unshrunk - centre @ centre.T
    pooled = unshrunk - given_up + sum(priors[s] * alphas[s] for s in priors) * unshrunk

    within_basis = symmetric(basis.T @ pooled @ basis)
    ridge = np.zeros((basis.shape[1], 0))
    if survey.embedder.conditional:
        values, vectors = np.linalg.eigh(within_basis)
        least = np.clip(subspace.rounding @ (basis @ vectors) ** 2, RIDGE, 0.1)
        ridge = (vectors * np.sqrt(least))[:, values < least]
    inverse = inverse_factor(within_basis + ridge @ ridge.T)
    # Any rotation of a whitener is a whitener.
    turned = np.linalg.qr(times(inverse, np.hstack([basis.T, ridge]), lower=True), mode="r")
    whitener, white_ridge = (part.copy() for part in np.hsplit(turned, [len(basis)]))
    return Pool(
        embedder=survey.embedder,
        shrinkage=shrinkage,
        mean=survey.total.mean,
        covariance=total,
        centre=centre,
        whitener=whitener,
        colouring=pooled @ whitener.T + total @ (basis @ ridge) @ white_ridge.T,
        anchor=symmetric(times(whitener, times(whitener, unshrunk), right=True)),
        ridge=white_ridge,
    )


def _alpha(shrinkage: float | Literal["auto"], rank: int, rows: float) -> float:
    return rank / (rows + rank) if shrinkage == "auto" else float(shrinkage)


def _term(
    embedder: Embedder,
    priors: Mapping[str, float],
    alphas: Mapping[str, float],
    name: str,
    summary: Summary,
) -> tuple[Array, Array, Array]:
    state, p = embedder(summary.moments), priors[name]
    second = outer(state.G.T)
    second += state.H
    second *= p
    return second, p * alphas[name] * state.H, p * state.G
