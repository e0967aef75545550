"""The models at the end of a predictor: linear ones with a penalty, or the user's own.

A head gives one number for each numeric target, or one logit for each class.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lifestream.adapt.head import Head
from lifestream.adapt.linear import Linear
from lifestream.core.arrays import Array, Rows
from lifestream.heldout.metrics import ABSENT
from lifestream.heldout.ridge import Ridge


def logistic(X: Array, y: Rows, weights: Array, path: Ridge, penalty: float) -> Linear:
    """Multinomial regression: the weighted mean log loss, plus `penalty / 2 · ‖weights‖²`.

    It is solved in coordinates whitened by `path`, where L-BFGS needs few steps.
    """
    from scipy.optimize import minimize

    values, vectors = path.spectrum
    present, y = np.unique(y, return_inverse=True)
    k, share = len(present), weights / weights.sum()
    centred = (X - path.mean) @ vectors
    stretch = 1 / np.sqrt((values + 1e-3) / (2 * k) + penalty)
    # Single precision and a row for each class make a step several times faster.
    Z = np.column_stack([centred * stretch, np.full(len(X), np.sqrt(k))])
    Z = Z.astype(np.float32 if Z.size > 2**14 else np.float64)
    hits, share = (y, np.arange(len(X))), share.astype(Z.dtype)
    # Two classes have one weight vector in the usual form of the penalty, and here two halves.
    penalties = np.append(penalty * stretch**2, 0) * (2 if k == 2 else 1)

    def loss(flat: Array) -> tuple[float, Array]:
        W = flat.reshape(k, -1)
        logits = np.ascontiguousarray((Z @ W.T.astype(Z.dtype)).T)
        logits -= logits.max(axis=0)
        errors = np.exp(np.maximum(logits, -30))
        totals = errors.sum(axis=0)
        value = np.sum(share * (np.log(totals) - logits[hits]), dtype=np.float64)
        errors *= share / totals
        errors[hits] -= share
        return value + np.sum(penalties * W**2) / 2, (errors @ Z + penalties * W).ravel()

    options = {"maxiter": 100, "ftol": 1e-5}
    found = minimize(loss, np.zeros(Z.shape[1] * k), jac=True, method="L-BFGS-B", options=options)
    W = found.x.reshape(k, -1).T
    slopes, bias = np.zeros_like(path.effects), np.full(path.effects.shape[1], ABSENT)
    slopes[:, present], bias[present] = vectors * stretch @ W[:-1], W[-1] * np.sqrt(k)
    return Linear(slopes, bias - path.mean @ slopes)


@dataclass(frozen=True, eq=False)
class Foreign(Head, kind="foreign"):
    """The user's fitted estimator. Only a pickle can hold it."""

    model: Any
    """None if the learning rows had one class."""
    present: Rows | None
    """The outputs that are its classes. None for a regressor."""
    outputs: int

    @classmethod
    def fit(cls, estimator: Any, X: Array, y: Rows, outputs: int, classes: bool) -> Foreign:
        from sklearn.base import clone

        present = np.unique(y) if classes else None
        model = None
        if present is None or len(present) > 1:
            model = clone(estimator).fit(X, y if classes or outputs > 1 else y[:, 0])
        return cls(model, present, outputs)

    def __call__(self, X: Rows) -> Array:
        if self.present is None:
            return np.asarray(self.model.predict(X), float).reshape(len(X), -1)
        logits = np.full((len(X), self.outputs), ABSENT)
        logits[:, self.present] = 0 if self.model is None else self._logits(X)
        return logits

    def _logits(self, X: Array) -> Array:
        if hasattr(self.model, "predict_proba"):
            return np.log(self.model.predict_proba(X) + 1e-12)
        if not hasattr(self.model, "decision_function"):
            return np.log((self.model.predict(X)[:, None] == self.present) + 1e-12)
        margins = self.model.decision_function(X)
        return margins if margins.ndim == 2 else np.outer(margins, [-0.5, 0.5])
