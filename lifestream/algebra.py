"""The algebra of Gaussian embeddings on which LIFE is built.

An embedding packs a covariance `H` and a mean `G` into one positive definite matrix::

    Φ(H, G) = [[H + GGᵀ, G], [Gᵀ, I]]

Divergences between Gaussians are traces of ratios of such matrices.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lifestream.core.arrays import Array, inverse_root, symmetric
from lifestream.core.errors import DataError

__all__ = ["Embedding", "dependence", "expectation", "expected_ratio", "jeffreys", "kl", "ratio"]


@dataclass(frozen=True, eq=False, init=False)
class Embedding:
    """`Φ(H, G)`.

    Parameters
    ----------
    H : (m, m) array
        A positive definite covariance.
    G : (m,) or (m, n) array
        A mean, or `n` columns of conditional means.
    """

    H: Array
    G: Array

    def __init__(self, H: ArrayLike, G: ArrayLike) -> None:
        covariance, mean = np.asarray(H, dtype=float), np.asarray(G, dtype=float)
        if mean.ndim == 1:
            mean = mean[:, None]
        if mean.ndim != 2 or covariance.shape != (len(mean), len(mean)):
            raise DataError(
                f"H must be m×m and G must have m rows; got {covariance.shape} and {mean.shape}."
            )
        object.__setattr__(self, "H", covariance)
        object.__setattr__(self, "G", mean)

    @property
    def matrix(self) -> Array:
        """The (m + n, m + n) matrix itself."""
        G = self.G
        return np.block([[self.H + G @ G.T, G], [G.T, np.eye(G.shape[1])]])


def ratio(first: Embedding, second: Embedding) -> Embedding:
    """`Φ₁ : Φ₂ = Φ(H₂^-½ H₁ H₂^-½, H₂^-½ (G₁ − G₂))`, with the symmetric root."""
    if first.G.shape != second.G.shape:
        raise DataError(f"The embeddings differ in shape: {first.G.shape} and {second.G.shape}.")
    root = inverse_root(second.H)
    return Embedding(symmetric(root @ first.H @ root), root @ (first.G - second.G))


def expectation(embeddings: Sequence[Embedding], priors: ArrayLike | None = None) -> Embedding:
    """`Φ̄ = Σ pₗ Φₗ`, the embedding of the mixture. Priors default to equal, and are normalised."""
    weighted = list(zip(_normalised(priors, len(embeddings)), embeddings, strict=True))
    mean = np.sum([p * e.G for p, e in weighted], axis=0)
    spread = np.sum([p * (e.H + (e.G - mean) @ (e.G - mean).T) for p, e in weighted], axis=0)
    return Embedding(spread, mean)


def expected_ratio(embeddings: Sequence[Embedding], priors: ArrayLike | None = None) -> Embedding:
    """`R = Σ pₗ (Φ̄ : Φₗ)`, which is the identity when no state differs from another."""
    pool = expectation(embeddings, priors)
    return expectation([ratio(pool, e) for e in embeddings], priors)


def dependence(embeddings: Sequence[Embedding], priors: ArrayLike | None = None) -> float:
    """`S = ½ tr(R − I)`: the mean KL divergence between two random states, in nats."""
    return _half_excess(expected_ratio(embeddings, priors))


def kl(first: Embedding, second: Embedding) -> float:
    """`KL(N₁ ‖ N₂) = ½ (tr(Φ₁:Φ₂ − I) − log det(Φ₁:Φ₂))`, in nats."""
    relative = ratio(first, second)
    return _half_excess(relative) - float(np.linalg.slogdet(relative.H)[1]) / 2


def jeffreys(first: Embedding, second: Embedding) -> float:
    """`KL(N₁ ‖ N₂) + KL(N₂ ‖ N₁)`, in nats."""
    return _half_excess(ratio(first, second)) + _half_excess(ratio(second, first))


def _half_excess(embedding: Embedding) -> float:
    return float(np.trace(embedding.H) - len(embedding.H) + np.sum(embedding.G**2)) / 2


def _normalised(priors: ArrayLike | None, count: int) -> Array:
    weights = np.ones(count) if priors is None else np.asarray(priors, dtype=float)
    if weights.shape != (count,) or not np.all(weights >= 0) or not 0 < weights.sum() < np.inf:
        raise DataError("Give at least one embedding, and one non-negative prior for each.")
    return weights / weights.sum()
