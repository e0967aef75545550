"""The first pass over the states: their mixture, and how the target is spread among them.

It gives the `Embedder`, which takes any one state's moments to its embedding `Φ(Hₗ, Gₗ)`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from lifestream.algebra import Embedding
from lifestream.core.arrays import EPS, Array, axes, outer
from lifestream.core.errors import DataError
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample
from lifestream.core.states import States, Summary
from lifestream.core.wording import listed
from lifestream.heldout.rows import positions
from lifestream_storage.messages import Message, Option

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

    def design(self, rows: Sample) -> Array:
        """The rows' targets as indicators of the classes, or whitened. Else it has no columns."""
        if self.shares is not None:
            return (positions(rows.labels, self.classes)[:, None] == range(len(self.classes))) * 1.0
        if self.target_mean is not None and self.target_whitener is not None:
            return (np.asarray(rows.targets) - self.target_mean) @ self.target_whitener.T
        return np.zeros((len(rows), 0))

    def residuals(self, rows: Sample, centre: Array) -> Array:
        """The rows less what a pool expects of their targets. Its `G` is `reference + centre`."""
        G = self.reference + centre
        if self.shares is None:
            return rows.features - G[:, -1] - self.design(rows) @ G[:, :-1].T
        # The last row is the mean of all classes, and serves one that was never seen.
        means = np.vstack([(G / np.sqrt(self.shares)).T, G @ np.sqrt(self.shares)])
        return rows.features - means[positions(rows.labels, self.classes)]

    def _by_class(self, moments: Moments, shares: Array) -> Embedding:
        G = np.zeros_like(self.reference)
        class_means = dict(zip(moments.classes, moments.means, strict=True))
        for c, name in enumerate(self.classes):
            if name in class_means:
                G[:, c] = np.sqrt(shares[c]) * class_means[name] - self.reference[:, c]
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


@dataclass(frozen=True, eq=False)
class Survey:
    total: Moments
    """The features' moments in the prior-weighted mixture of the states."""
    embedder: Embedder
    support: dict[str, Array]
    """For each state and column of `G`, the rows behind it, divided by its class's share."""
    confounding: float
    """The share of the target's variation that the state alone explains. 0 if unconditional."""


def survey(
    states: States, priors: Mapping[str, float], conditional: bool | Literal["auto"]
) -> Survey:
    """With "auto" the fit is conditional if every state has a target."""
    joint, class_means, targets = states.total(partial(_term, priors, bool(conditional)))
    total = joint.marginal()
    unlabelled = [name for name, target in targets.items() if target is None]
    if not conditional or (conditional == "auto" and unlabelled):
        support = {name: np.array([float(n)]) for name, n in states.rows.items()}
        return Survey(total, Embedder(total.means.T), support, 0.0)
    if unlabelled:
        raise DataError(
            f"A conditional fit needs a target, and rows of {listed(unlabelled)} have none."
        )
    if class_means:
        return _by_class(total, priors, class_means, targets)
    return _by_regression(joint, priors, states.rows, targets)


def _term(
    priors: Mapping[str, float], conditional: bool, name: str, summary: Summary
) -> tuple[Moments, dict[str, Any], dict[str, Any]]:
    moments, p = summary.moments, priors[name]
    if not (conditional and moments.labelled):
        return moments.marginal().weighted(p), {}, {name: None}
    joint = moments.without_classes().weighted(p)
    if not moments.classes:
        return joint, {}, {name: moments.mean[moments.n_features :]}
    means = {c: (p * mean, p) for c, mean in zip(moments.classes, moments.means, strict=True)}
    return joint, means, {name: dict(zip(moments.classes, moments.counts, strict=True))}


def _by_class(
    total: Moments,
    priors: Mapping[str, float],
    class_means: Mapping[str, tuple[Array, float]],
    class_counts: Mapping[str, Mapping[str, float]],
) -> Survey:
    classes = tuple(sorted(class_means))
    counts = np.array([[class_counts[s].get(c, 0.0) for c in classes] for s in priors])
    p, state_shares = np.array(list(priors.values())), counts / counts.sum(axis=1, keepdims=True)
    shares = p @ state_shares
    means = np.column_stack([class_means[c][0] / class_means[c][1] for c in classes])
    # A class that a state lacks takes the pool's mean, which has none of that state's noise.
    support = np.where(counts > 0, counts / shares, np.inf)
    impurity = 1 - shares @ shares
    explained = p @ np.sum((state_shares - shares) ** 2, axis=1)
    return Survey(
        total,
        Embedder(means * np.sqrt(shares), classes, shares),
        dict(zip(priors, support, strict=True)),
        float(explained / impurity) if len(classes) > 1 else 0.0,
    )


def _by_regression(
    joint: Moments,
    priors: Mapping[str, float],
    rows: Mapping[str, int],
    target_means: Mapping[str, Array],
) -> Survey:
    m, covariance, mean = joint.n_features, joint.covariance, joint.mean
    scale = np.sqrt(np.maximum(covariance.diagonal()[m:], 0))
    if np.any(scale <= 4 * EPS * np.abs(mean[m:])):
        text = "A target is constant, so there is nothing to condition on. To ignore it, pass "
        raise DataError(Message(text, Option("conditional", False), "."))
    values, vectors = np.linalg.eigh(covariance[m:, m:] / scale / scale[:, None])
    real = values > 100 * len(values) * joint.product_eps
    whitener = (vectors[:, real] / np.sqrt(values[real])).T / scale
    reference = np.column_stack([covariance[:m, m:] @ whitener.T, mean[:m]])
    explained = sum(
        p * np.mean((whitener @ (target_means[name] - mean[m:])) ** 2) for name, p in priors.items()
    )
    return Survey(
        joint.marginal(),
        Embedder(reference, target_mean=mean[m:], target_whitener=whitener),
        {name: np.full(reference.shape[1], float(n)) for name, n in rows.items()},
        float(explained),
    )
