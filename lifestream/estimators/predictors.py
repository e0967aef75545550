"""`LIFEClassifier` and `LIFERegressor`: predictors that adapt to each new state."""

from __future__ import annotations

import os
import warnings
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_feature_names_in, check_is_fitted

from lifestream.adaptation.export import Portable
from lifestream.adaptation.linear import softmax
from lifestream.adaptation.search import learn_predictor
from lifestream.adaptation.state_map import StateMap
from lifestream.core.arrays import Array, Rows
from lifestream.core.errors import LifestreamWarning
from lifestream.core.kernel import Coded
from lifestream.core.settings import Settings
from lifestream.core.states import gross_values
from lifestream.estimators import tagged
from lifestream.estimators.frames import validate_data
from lifestream.estimators.life import sound_states
from lifestream.evaluation import fit_model

_SHARED = """

    The penalty, the directions to drop and the way to adapt are all chosen on held-out states.

    Parameters
    ----------
    estimator : scikit-learn estimator, optional
        Your own model, in place of the linear one. Clones of it are fitted about twenty times on
        a sample, to choose the alignment, and then on all rows.
    n_components : int, "auto" or "all"
        How many of LIFE's directions to predict from. "auto" drops only shortcuts, and directions
        that hurt on held-out states.

    Attributes
    ----------
    expected_ : Expected
        The score to expect in a new state when `states` is given to `predict`: its `mean`, an
        interval from `low` to `high`, and the held-out states' `scores`.
    unadapted_ : Expected
        The same without `states`.
    plain_ : Expected
        The same for scikit-learn's default linear model, or `estimator`, on all columns.
    summary_ : str
        What was chosen, and those scores.
    """


@dataclass(eq=False, repr=False)
class _Predictor(BaseEstimator):
    __metadata_request__fit: ClassVar = {"states": True}
    __metadata_request__predict: ClassVar = {"states": True}
    __metadata_request__score: ClassVar = {"states": True}

    estimator: Any = None
    _: KW_ONLY
    n_components: int | Literal["auto", "all"] = "auto"

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        states: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn to predict in states like these.

        Parameters
        ----------
        X : (rows, features) array or data frame
        y : (rows,) array
            For `LIFERegressor` it may also be (rows, targets).
        states : (rows,) array
            The state of each row. With only one, nothing can be learned about adapting.
        sample_weight : (rows,) array, optional
            A row counts as this many copies of itself.

        Returns
        -------
        self
        """
        settings = Settings(self.n_components, conditional=True)
        rows, target = self._checked(X, y)
        if states is None:
            tagged.warn_of_no_states("the model can neither adapt nor say what score to expect")
        tags, own = tagged.state_tags(states, len(rows)), self.estimator is not None
        summaries = tagged.summaries_of(rows, tags, target, sample_weight, all_rows=own)
        learning = sound_states(summaries, settings)
        varies = len(target.names) > 1 if isinstance(target, Coded) else np.ptp(target, 0).all()
        model = None
        if len(learning.rows) > 1 and varies and self.n_components != "all":
            model = fit_model(learning, settings)
        self._predictor = learn_predictor(learning, model, self.estimator)
        self.expected_, self.unadapted_ = self._predictor.expected, self._predictor.unadapted
        self.plain_, self.summary_ = self._predictor.plain, self._predictor.summary()
        for note in gross_values(summaries.values()).notes(_check_feature_names_in(self, None)):
            warnings.warn(note, LifestreamWarning, stacklevel=2)
        return self

    def export(self, path: str | os.PathLike[str], X: ArrayLike | None = None) -> None:
        """Write the linear model as a file that needs no lifestream.

        Parameters
        ----------
        path : str or path
            It ends in .npz or .onnx.
        X : (rows, features) array or data frame, optional
            Rows of one state, to which the exported model is adapted. By default it is the model
            that needs no adapting.
        """
        check_is_fitted(self)
        summary = None
        if X is not None:
            rows = validate_data(self, X, reset=False)
            (summary,) = tagged.summaries_of(rows, tagged.state_tags(None, len(rows))).values()
        rule, columns = self._predictor.rule(summary), _check_feature_names_in(self, None)
        tagged.write(Portable(columns, StateMap(rule), self._learned_classes()), path)

    def _checked(self, X: ArrayLike, y: ArrayLike) -> tuple[Rows, Coded | Array]:
        raise NotImplementedError

    def _learned_classes(self) -> Rows | None:
        return None

    def _outputs(self, X: ArrayLike, states: ArrayLike | None) -> Array:
        check_is_fitted(self)
        rows, predictor = validate_data(self, X, reset=False), self._predictor
        tags = tagged.state_tags(states, len(rows))
        if states is None or not predictor.adapts:
            return predictor.rule()(rows)
        outputs = np.empty((len(rows), len(predictor.task.classes or predictor.task.variances)))
        for _, own in tagged.by_state(tags):
            (summary,) = tagged.summaries_of(rows[own], tagged.state_tags(None, len(own))).values()
            outputs[own] = predictor.rule(summary)(rows[own])
        return outputs


class LIFEClassifier(ClassifierMixin, _Predictor):
    __doc__ = (
        "A classifier for new states, which adapts to each from its unlabelled rows." + _SHARED
    )
    __metadata_request__predict_proba: ClassVar = {"states": True}

    def predict(self, X: ArrayLike, states: ArrayLike | None = None) -> Rows:
        """Each row's class.

        Parameters
        ----------
        X : (rows, features) array or data frame
        states : (rows,) array, optional
            Each state is then adapted to, from its rows in `X`. Without it, rows are predicted one
            by one, by the best model that needs no adapting.

        Returns
        -------
        (rows,) array
        """
        likeliest = self.predict_proba(X, states).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: ArrayLike, states: ArrayLike | None = None) -> Array:
        """The probability of each of `classes_`, calibrated on held-out states.

        Parameters
        ----------
        X, states
            As for `predict`.

        Returns
        -------
        (rows, classes) array
        """
        learned = softmax(self._outputs(X, states))
        probabilities = np.zeros((len(learned), len(self.classes_)))
        probabilities[:, list(map(int, self._predictor.task.classes))] = learned
        return probabilities

    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        states: ArrayLike | None = None,
    ) -> float:
        """The accuracy of `predict(X, states)`."""
        return accuracy_score(y, self.predict(X, states), sample_weight=sample_weight)

    def _checked(self, X: ArrayLike, y: ArrayLike) -> tuple[Rows, Coded | Array]:
        rows, labels = validate_data(self, X, y)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        return rows, Coded(codes, [f"{i:09}" for i in range(len(self.classes_))])

    def _learned_classes(self) -> Rows:
        return self.classes_[list(map(int, self._predictor.task.classes))]


class LIFERegressor(RegressorMixin, _Predictor):
    __doc__ = "A regressor for new states, which adapts to each from its unlabelled rows." + _SHARED

    def predict(self, X: ArrayLike, states: ArrayLike | None = None) -> Array:
        """Each row's target.

        Parameters
        ----------
        X : (rows, features) array or data frame
        states : (rows,) array, optional
            Each state is then adapted to, from its rows in `X`. Without it, rows are predicted one
            by one, by the best model that needs no adapting.

        Returns
        -------
        (rows,) or (rows, targets) array
        """
        outputs = self._outputs(X, states)
        return outputs[:, 0] if self._one_target else outputs

    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        states: ArrayLike | None = None,
    ) -> float:
        """scikit-learn's R² of `predict(X, states)`."""
        return r2_score(y, self.predict(X, states), sample_weight=sample_weight)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _checked(self, X: ArrayLike, y: ArrayLike) -> tuple[Rows, Coded | Array]:
        rows, numbers = validate_data(self, X, y, multi_output=True, y_numeric=True)
        self._one_target = numbers.ndim == 1
        return rows, np.asarray(numbers, float).reshape(len(rows), -1)
