"""From one state's moments to its embedding `Φ(Hₗ, Gₗ)`."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lifestream.algebra import Embedding
from lifestream.core.arrays import Array, axes, outer
from lifestream.core.moments import Moments

# A target direction counts as constant below this share of its pooled variance.
_FLAT_TARGET = 1e-10


@dataclass(frozen=True, eq=False)
class Embedder:
    """What all states share: the target's pooled distribution, and pooled conditional means.

    Weighting `G` by the pooled target is what keeps a change in class balance from counting as
    dependence. With neither classes nor numeric targets, the embedding is unconditional.
    """

    reference: Array = axes("feature", "mean")
    """A pooled `G`. It stands in for whatever a state cannot tell, such as a class it lacks."""
    classes: tuple[str, ...] = ()
    shares: Array | None = axes("mean", default=None)
    """The pooled share of each class."""
    target_mean: Array | None = axes("target", default=None)
    target_whitener: Array | None = axes("target_axis", "target", default=None)

    @property
    def conditional(self) -> bool:
        return self.shares is not None or self.target_mean is not None

    def __call__(self, moments: Moments) -> Embedding:
        """`Φ(Hₗ, Gₗ − reference)`. Conditional embeddings need moments with the target."""
        if self.shares is not None:
            return self._by_class(moments, self.shares)
        if self.target_mean is not None and self.target_whitener is not None:
            return self._by_regression(moments, self.target_mean, self.target_whitener)
        marginal = moments.marginal()
        return Embedding(marginal.covariance, marginal.means.T - self.reference)

    def _by_class(self, moments: Moments, shares: Array) -> Embedding:
        G = np.zeros_like(self.reference)
        own = dict(zip(moments.classes, moments.means, strict=True))
        for c, name in enumerate(self.classes):
            if name in own:
                G[:, c] = np.sqrt(shares[c]) * own[name] - self.reference[:, c]
        return Embedding(moments.scatter / moments.count, G)

    def _by_regression(self, moments: Moments, centre: Array, whitener: Array) -> Embedding:
        # In the pool's whitened target u, `[A b]·Φ_y^½` is the slope beside the mean at u = 0.
        m, covariance, mean = moments.n_features, moments.covariance, moments.mean
        cross = covariance[:m, m:] @ whitener.T
        spread = whitener @ covariance[m:, m:] @ whitener.T
        values, vectors = np.linalg.eigh(spread)
        seen = values > _FLAT_TARGET
        inverse = vectors[:, seen] / values[seen] @ vectors[:, seen].T
        pooled_slope = self.reference[:, :-1]
        slope = pooled_slope + (cross - pooled_slope @ spread) @ inverse
        level = mean[:m] - slope @ whitener @ (mean[m:] - centre)
        residual = covariance[:m, :m] - outer((cross @ vectors[:, seen] / np.sqrt(values[seen])).T)
        return Embedding(residual, np.column_stack([slope, level]) - self.reference)
