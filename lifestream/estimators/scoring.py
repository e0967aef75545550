"""An evaluation's scores from the user's own estimator or scorer, which need the rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import get_scorer, get_scorer_names

from lifestream.core.arrays import Array, Rows
from lifestream.core.errors import DataError
from lifestream.core.summarising.kernel import Coded
from lifestream.core.wording import METRICS
from lifestream.heldout.folds import Split
from lifestream.heldout.metrics import Task

Scoring: TypeAlias = str | Callable[[BaseEstimator, Rows, Rows], float]


class EstimatorScorer:
    """Fits a copy of an estimator to each fold's features. It is an `evaluation.holdout.Scorer`."""

    def __init__(
        self,
        estimator: BaseEstimator | None,
        scoring: Scoring | None,
        X: Rows,
        y: Rows,
        states: Coded,
        classes: bool,
    ) -> None:
        if not (scoring is None or callable(scoring) or scoring in get_scorer_names()):
            raise DataError(
                "scoring must be one of sklearn.metrics.get_scorer_names(), or a function of "
                f"(estimator, X, y), not {scoring!r}."
            )
        if estimator is None:
            estimator = LogisticRegression(max_iter=1000) if classes else Ridge()
        if not hasattr(estimator, "predict"):
            raise DataError(f"estimator must be a classifier or a regressor, not {estimator!r}.")
        self.estimator, self.scoring, self.name = estimator, scoring, type(estimator).__name__
        self.constant = DummyClassifier() if classes else DummyRegressor()
        self.X, self.y = X, y[:, 0] if y.shape[1:] == (1,) else y
        self.rows = {name: np.flatnonzero(states.codes == i) for i, name in enumerate(states.names)}

    def metrics(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        if self.scoring is None or self.scoring in usual:
            ranks = any(hasattr(self.estimator, m) for m in ("predict_proba", "decision_function"))
            return tuple(
                name for name in usual if ranks or name != "roc_auc" or name == self.scoring
            )
        scoring = self.scoring
        return (scoring if isinstance(scoring, str) else getattr(scoring, "__name__", "score"),)

    def __call__(
        self, split: Split, weights: Array, centred: bool, metrics: tuple[str, ...]
    ) -> dict[str, Array]:
        features = {name: self.X[self.rows[name]] @ weights for name in split.learning + split.held}
        if centred:
            features = {name: X - X.mean(axis=0) for name, X in features.items()}
        learning = np.vstack([features[name] for name in split.learning])
        y = np.concatenate([self.y[self.rows[name]] for name in split.learning])
        origin = learning.mean(axis=0)
        # Most classifiers refuse a single class, for which the constant guess is all there is.
        learns = weights.size and np.any(y != y[0])
        fitted = clone(self.estimator if learns else self.constant).fit(learning - origin, y)
        return {
            name: self._scores(fitted, features[name] - origin, self.y[self.rows[name]], y, metrics)
            for name in split.held
        }

    def _scores(
        self, fitted: BaseEstimator, X: Rows, y: Rows, learned: Rows, metrics: tuple[str, ...]
    ) -> Array:
        if callable(self.scoring) or metrics[0] not in METRICS:
            return np.array([get_scorer(self.scoring)(fitted, X, y)], float)
        predicted = fitted.predict(X)
        if metrics == ("r2",):
            task = Task("r2", variances=tuple(np.atleast_1d(learned.var(axis=0))))
            return np.array([task.score(predicted, y)])
        classes, truth = np.unique([*y, *predicted], return_inverse=True)
        task, outputs = Task("accuracy", shares=(1,)), (predicted[:, None] == classes) * 1.0
        scores = {m: task.score(outputs, truth[: len(y)], m) for m in metrics if m != "roc_auc"}
        if "roc_auc" in metrics and len(fitted.classes_) == 2 and np.any(y != y[0]):
            scores["roc_auc"] = get_scorer("roc_auc")(fitted, X, y)
        return np.array([scores.get(metric, np.nan) for metric in metrics])
