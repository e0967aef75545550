"""The user's own scikit-learn estimator as a head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lifestream.adapt.head import Head
from lifestream.core.arrays import Array, Rows
from lifestream.heldout.metrics import ABSENT

_UNSURE = 1e-4
"""Added to each probability, so that a temperature can soften even a model that is always sure."""


@dataclass(frozen=True, eq=False)
class Foreign(Head, kind="foreign"):
    """The user's fitted estimator. Only a pickle can hold it."""

    model: Any
    """None if the learning rows had one class."""
    present: Rows | None
    """The outputs that are its classes. None for a regressor."""
    outputs: int
    unsure: float = 1e-12

    @classmethod
    def fit(cls, estimator: Any, X: Array, y: Rows, weights: Array, classes: int) -> Foreign:
        """Whole weights become copies of their rows, which every estimator takes."""
        from sklearn.base import clone
        from sklearn.utils.validation import has_fit_parameter

        present, options = np.unique(y) if classes else None, {}
        if present is not None and len(present) == 1:
            return cls(None, present, classes)
        whole = (weights % 1 == 0).all() and weights.mean() <= 16
        if not whole and has_fit_parameter(estimator, "sample_weight"):
            options["sample_weight"] = weights / weights.mean()
        else:
            copies = weights if whole else weights / min(weights.mean(), 4 * weights.min())
            copies = np.diff(np.cumsum(copies * min(16 / copies.mean(), 1)).round(), prepend=0)
            X, y = (np.repeat(part, copies.astype(int), axis=0) for part in (X, y))
        outputs = classes or y.shape[1]
        model = clone(estimator).fit(X, y if classes or outputs > 1 else y[:, 0], **options)
        return cls(model, present, outputs, _UNSURE)

    def __call__(self, X: Rows) -> Array:
        if self.present is None:
            return np.asarray(self.model.predict(X), float).reshape(len(X), -1)
        logits = np.full((len(X), self.outputs), ABSENT)
        logits[:, self.present] = 0 if self.model is None else self._logits(X)
        return logits

    def _logits(self, X: Rows) -> Array:
        if hasattr(self.model, "predict_proba"):
            return np.log(self.model.predict_proba(X) + self.unsure)
        if not hasattr(self.model, "decision_function"):
            return np.log((self.model.predict(X)[:, None] == self.present) + self.unsure)
        margins = self.model.decision_function(X)
        return margins if margins.ndim == 2 else np.outer(margins, [-0.5, 0.5])
