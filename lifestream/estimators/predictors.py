"""`LIFEClassifier` and `LIFERegressor`: predictors that adapt to each new state."""

from __future__ import annotations

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from lifestream.adapt.aligning.state_map import StateMap
from lifestream.adapt.export import Portable
from lifestream.adapt.predicting.predictor import Predictor
from lifestream.adapt.predicting.search import learn_predictor
from lifestream.core.arrays import Array, Rows
from lifestream.core.extremes.bounds import Bounds, clipped
from lifestream.core.features.encoding import Encoding, any_encoding
from lifestream.core.settings import Settings
from lifestream.core.states import Summary
from lifestream.core.summarising.kernel import Coded
from lifestream.core.summarising.small_groups import small_groups_rounded
from lifestream.estimators import blocks, inputs, tagged
from lifestream.estimators.base import warn
from lifestream.estimators.pickling import Pickled
from lifestream.heldout.metrics import Expected
from lifestream.life.decision import fit_model
from lifestream_storage.roles import Roles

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
class _Predictor(Pickled, BaseEstimator):
    __metadata_request__fit: ClassVar = {"states": True}
    __metadata_request__predict: ClassVar = {"states": True}
    __metadata_request__score: ClassVar = {"states": True}
    stored_as: ClassVar = "LIFEPredictor"
    _stored: ClassVar = {
        "_roles": Roles,
        "_encoding": Encoding,
        "_bounds": Bounds,
        "_predictor": Predictor,
        **dict.fromkeys(["expected_", "unadapted_", "plain_"], Expected),
    }

    estimator: BaseEstimator | None = None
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
        target, given = self._target(y), inputs.validated(self, X, reset=True)
        tagged.require_length("y", target, rows := given.rows.shape[0])
        if states is None:
            tagged.warn_of_no_states("the model can neither adapt nor say what score to expect")
        tags, own = tagged.state_tags(states, rows), self.estimator is not None
        screened = tagged.screened(given, tags, target, sample_weight, all_rows=own)
        learning, self._bounds = small_groups_rounded(screened.states), screened.bounds
        varies = len(target.names) > 1 if isinstance(target, Coded) else np.ptp(target, 0).all()
        model = None
        if len(learning.rows) > 1 and varies and self.n_components != "all":
            model = fit_model(learning, settings)
        self._encoding = model.encoder if model else any_encoding(learning)
        self._predictor = learn_predictor(self._encoding.over(learning), model, self.estimator)
        self.expected_, self.unadapted_ = self._predictor.expected, self._predictor.unadapted
        self.plain_, self.summary_ = self._predictor.plain, self._predictor.summary()
        warn(screened.oddities.notes(inputs.column_names(self)))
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
        summary = None if X is None else self._summary(inputs.validated(self, X, reset=False))
        found, classes = StateMap(self._predictor.linear_rule(summary)), self._learned_classes()
        portable = Portable(inputs.column_names(self), found, classes, encoding=self._encoding)
        Path(path).write_bytes(portable.encoded(os.fspath(path)))

    def __sklearn_tags__(self) -> Tags:
        return inputs.with_gaps_and_sparse(super().__sklearn_tags__())

    def _summary(self, state: inputs.Given) -> Summary:
        tags = tagged.state_tags(None, state.rows.shape[0])
        screened = tagged.screened(state, tags, bounds=vars(self).get("_bounds"))
        (raw,) = screened.states.summaries.values()
        return self._encoding.summary(raw)

    def _applied(self, rows: Rows, state: Summary | None = None) -> Array:
        rule, bounds = self._predictor.rule(state), vars(self).get("_bounds")
        bounds = bounds and bounds.of_state(state and state.probe)
        return blocks.applied(lambda block: rule(self._encoding(clipped(bounds, block))), rows)

    def _target(self, y: ArrayLike) -> Coded | Array:
        raise NotImplementedError

    def _learned_classes(self) -> Rows | None:
        return None

    def _outputs(self, X: ArrayLike, states: ArrayLike | None) -> Array:
        check_is_fitted(self)
        given, predictor = inputs.validated(self, X, reset=False), self._predictor
        tags = tagged.state_tags(states, given.rows.shape[0])
        if states is None or not predictor.adapts:
            return self._applied(given.rows)
        task = predictor.task
        outputs = np.empty((len(tags.codes), len(task.classes or task.variances)))
        for _, own in tagged.by_state(tags):
            state = given[own]
            outputs[own] = self._applied(state.rows, self._summary(state))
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
        learned = softmax(self._outputs(X, states), axis=1)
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

    def _target(self, y: ArrayLike) -> Coded | Array:
        labels = validate_data(self, y=y)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        # Each class is named by its place in `classes_`, padded so that names sort as places do.
        return Coded(codes, [f"{i:09}" for i in range(len(self.classes_))])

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

    def _target(self, y: ArrayLike) -> Coded | Array:
        numbers = validate_data(self, y=y, multi_output=True, y_numeric=True)
        self._one_target = numbers.ndim == 1
        return np.asarray(numbers, float).reshape(len(numbers), -1)
