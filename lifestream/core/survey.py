"""The first pass over the states: their mixture, and how the target is spread among them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from lifestream.core.arrays import EPS, Array
from lifestream.core.embedding import Embedder
from lifestream.core.errors import DataError
from lifestream.core.moments import Moments
from lifestream.core.states import States, Summary
from lifestream.core.wording import listed
from lifestream_storage.messages import Message, Option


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
    p, own_shares = np.array(list(priors.values())), counts / counts.sum(axis=1, keepdims=True)
    shares = p @ own_shares
    means = np.column_stack([class_means[c][0] / class_means[c][1] for c in classes])
    # A class that a state lacks takes the pool's mean, which has none of that state's noise.
    support = np.where(counts > 0, counts / shares, np.inf)
    impurity = 1 - shares @ shares
    explained = p @ np.sum((own_shares - shares) ** 2, axis=1)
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
