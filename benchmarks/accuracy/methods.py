"""The baselines. Each finds features, or a classifier, from the learning rows alone."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, softmax
from sklearn.linear_model import LogisticRegression

from lifestream.core.arrays import Array, Rows

Map: TypeAlias = Callable[[Rows], Rows]

IRM_PENALTIES = (0, 1, 100, 10_000)
"""Raised in stages, as the penalty has poor local minima."""
DRO_TEMPERATURE = 0.01


def installed(package: str) -> bool:
    return find_spec(package) is not None


def whitened(X: Rows) -> Map:
    """So that a classifier's ridge treats every method's features alike."""
    mean = X.mean(axis=0, dtype=float)
    scale = np.maximum(X.std(axis=0, dtype=float), 1e-30)
    values, vectors = np.linalg.eigh(np.atleast_2d(np.cov((X - mean) / scale, rowvar=False)))
    real = values > 1e-10 * values[-1]
    weights = vectors[:, real] / np.sqrt(values[real]) / scale[:, None]
    return lambda rows: (rows - mean) @ weights


def logistic(X: Rows, y: Rows, features: Map = np.asarray, *, balanced: bool = False) -> Map:
    """Logistic regression on whitened features. Alone, this is ERM."""
    Z = features(X)
    white = whitened(Z)
    weight = "balanced" if balanced else None
    classifier = LogisticRegression(max_iter=1000, class_weight=weight).fit(white(Z), y)
    return lambda rows: classifier.predict(white(features(rows)))


def irm(X: Rows, y: Rows, states: Rows) -> Map:
    """Linear IRMv1 (Arjovsky et al. 2019), for labels 0 and 1."""
    design, parts = _signed_parts(X, y, states)
    weights = np.zeros(parts[0].shape[1])
    for penalty in IRM_PENALTIES:
        weights = _minimise(irm_objective, weights, parts, penalty)
    return lambda rows: (design(rows) @ weights > 0).astype(int)


def irm_objective(weights: Array, parts: list[Array], penalty: float) -> tuple[float, Array]:
    """Each state's loss, plus the square of its slope in a multiplier on the logit."""
    value, gradient = 0.0, np.zeros_like(weights)
    for part in parts:
        margin = part @ weights
        miss = expit(-margin)
        slope = -np.mean(miss * margin)
        value += np.logaddexp(0, -margin).mean() + penalty * slope**2
        of_slope = miss * ((1 - miss) * margin - 1)
        gradient += (2 * penalty * slope * of_slope - miss) @ part / len(part)
    return value, gradient


def group_dro(X: Rows, y: Rows, states: Rows) -> Map:
    """Linear GroupDRO (Sagawa et al. 2019) over the groups state × label, for labels 0 and 1."""
    design, parts = _signed_parts(X, y, 2 * states + y)
    weights = _minimise(dro_objective, np.zeros(parts[0].shape[1]), parts, 1 / len(X))
    return lambda rows: (design(rows) @ weights > 0).astype(int)


def dro_objective(weights: Array, parts: list[Array], ridge: float) -> tuple[float, Array]:
    """A smooth maximum of the groups' losses."""
    margins = [part @ weights for part in parts]
    losses = np.array([np.logaddexp(0, -m).mean() for m in margins]) / DRO_TEMPERATURE
    slopes = np.array([-expit(-m) @ part / len(m) for m, part in zip(margins, parts, strict=True)])
    value = DRO_TEMPERATURE * logsumexp(losses) + ridge * weights @ weights / 2
    return value, softmax(losses) @ slopes + ridge * weights


def isr_mean(X: Rows, y: Rows, states: Rows, k: int) -> Map:
    """ISR-Mean (Wang et al. 2022): drop the directions in which class 1's mean moves.

    `E` states reveal at most `E − 1` of them, so more than `k` features may be left.
    """
    means = np.array([X[(states == s) & (y == 1)].mean(axis=0) for s in np.unique(states)])
    axes = np.linalg.svd(means - means.mean(axis=0))[2]
    return _projection(axes[min(len(means) - 1, X.shape[1] - k) :].T)


def isr_cov(X: Rows, y: Rows, states: Rows, k: int) -> Map:
    """ISR-Cov (the same): keep where class 1's covariances agree, averaged over pairs of states."""
    covariances = [np.cov(X[(states == s) & (y == 1)], rowvar=False) for s in np.unique(states)]
    bases = []
    for first, second in combinations(covariances, 2):
        values, vectors = np.linalg.eigh(first - second)
        bases.append(vectors[:, np.argsort(np.abs(values))[:k]])
    return _projection(np.linalg.svd(np.hstack(bases), full_matrices=False)[0][:, :k])


def stationary_subspace(X: Rows, states: Rows, k: int) -> Map:
    """Analytic stationary subspace analysis (Hara et al. 2010). It does not use the target."""
    parts = [X[states == s] for s in np.unique(states)]
    means = np.array([part.mean(axis=0, dtype=float) for part in parts])
    covariances = np.array([np.cov(part, rowvar=False) for part in parts])
    average = covariances.mean(axis=0)
    spread = np.mean(
        [(C - average) @ np.linalg.solve(average, C - average) for C in covariances], 0
    )
    return _projection(eigh(np.cov(means.T, bias=True) + spread / 2, average)[1][:, :k])


def leace(X: Rows, states: Rows) -> Map:
    """LEACE (Belrose et al. 2023) by its authors' package, erasing the state."""
    import torch
    from concept_erasure import LeaceEraser

    def tensor(rows: Rows) -> Any:
        return torch.tensor(np.asarray(rows, dtype=float))

    # Its rank tolerance is absolute, so it is given whitened rows.
    white = whitened(X)
    eraser = LeaceEraser.fit(tensor(white(X)), tensor(states[:, None] == np.unique(states)))
    return lambda rows: eraser(tensor(white(rows))).numpy()


def fit_baselines(
    X: Rows, y: Rows, states: Rows, k: int, *, balanced: bool = False
) -> dict[str, Map]:
    """Every baseline's classifier. Those that find a subspace are told its size, `k`."""
    after = partial(logistic, X, y, balanced=balanced)
    found = {
        "ERM": after(),
        "IRMv1": irm(X, y, states),
        "GroupDRO": group_dro(X, y, states),
        "ISR-Mean": after(isr_mean(X, y, states, k)),
        "ISR-Cov": after(isr_cov(X, y, states, k)),
        "Stationary subspace analysis": after(stationary_subspace(X, states, k)),
    }
    if installed("concept_erasure"):
        found["LEACE"] = after(leace(X, states))
    return found


def _signed_parts(X: Rows, y: Rows, groups: Rows) -> tuple[Map, list[Array]]:
    """The map to whitened rows with an intercept, and each group's such rows times ±1."""
    white = whitened(X)

    def design(rows: Rows) -> Rows:
        return np.column_stack([white(rows), np.ones(len(rows))])

    signed = design(X) * (2 * y[:, None] - 1)
    return design, [signed[groups == g] for g in np.unique(groups)]


def _minimise(objective: Callable[..., tuple[float, Array]], start: Array, *args: Any) -> Array:
    return minimize(objective, start, args, "L-BFGS-B", jac=True, options={"maxiter": 300}).x


def _projection(basis: Array) -> Map:
    return lambda rows: rows @ basis
