"""`Align`, the scikit-learn transformer that removes batch effects."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted

from lifestream.adapt.aligning.alignment import Alignment, refusal_notes
from lifestream.adapt.aligning.pooling import learn_alignment
from lifestream.adapt.aligning.settings import AlignParameters, AlignSettings
from lifestream.adapt.aligning.state_map import StateMap
from lifestream.adapt.export import Portable
from lifestream.adapt.prediction.learning import learn
from lifestream.adapt.prediction.settings import PredictorSettings
from lifestream.core.arrays import Array, Rows
from lifestream.core.errors import DataError
from lifestream.core.extremes.bounds import Bounds
from lifestream.core.features.encoding import Encoding, any_encoding
from lifestream.core.options import documented
from lifestream.core.screening import Screened
from lifestream.core.states import StatesInMemory
from lifestream.core.summarising.kernel import Coded, Target
from lifestream.core.summarising.small_groups import small_groups_rounded
from lifestream.core.wording import as_text, listed
from lifestream.estimators import blocks, inputs, tagged
from lifestream.estimators.base import warn
from lifestream.estimators.covariates import Covariates
from lifestream.estimators.pickling import Pickled
from lifestream_storage.roles import Roles

_FLOATS = [np.float64, np.float32]
_ROUTED = {"states": True, "covariates": True, "controls": True}

_LINEAR = PredictorSettings(heads="linear")


@dataclass(eq=False, repr=False)
class Align(AlignParameters, Pickled, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Move each state's rows onto the pool of all states, in the user's own columns.

    The pool is frozen by `fit`. A state that comes later is aligned from its own rows.

    Parameters
    ----------
    {options}

    Attributes
    ----------
    states_ : list of str
        The states whose maps are fixed: those of `fit` and of `register`.
    match_ : "means", "scales" or "covariance"
    summary_ : str
        What is matched, within what, and onto what.

    Examples
    --------
    >>> import numpy as np
    >>> site = np.repeat([0, 1], 500)
    >>> X = np.random.default_rng(0).normal(size=(1000, 3)) + 2 * site[:, None]
    >>> aligned = Align().fit_transform(X, states=site)
    >>> bool(np.allclose(aligned[:500].mean(axis=0), aligned[500:].mean(axis=0), atol=0.01))
    True
    """

    __metadata_request__fit: ClassVar = _ROUTED
    __metadata_request__transform: ClassVar = _ROUTED
    __metadata_request__inverse_transform: ClassVar = {"states": True, "covariates": True}
    stored_as: ClassVar = "Align"
    _stored: ClassVar = {
        "_roles": Roles,
        "_covariates": Covariates,
        "_encoding": Encoding,
        "_bounds": Bounds,
        "_alignment": Alignment,
        "_maps": dict[str, StateMap],
    }

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        states: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        controls: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Learn the pool, and the map of each of these states.

        Parameters
        ----------
        X : (rows, features) array or data frame
        y : (rows,) array, optional
            Classes or numbers whose effects are to be kept. Later states need none.
        states : (rows,) array
            The state of each row.
        covariates : (rows,) or (rows, covariates) array or data frame, optional
            Numbers or text, such as age and sex, whose effects are to be kept. Every later call
            needs them too.
        controls : (rows,) array of bool, optional
            Only these rows are learned from, and are taken to be alike in every state.
        sample_weight : (rows,) array, optional
            A row counts as this many copies of itself.

        Returns
        -------
        self
        """
        settings = AlignSettings.of(self)
        given = self._given(X, reset=True)
        rows, width = given.rows.shape
        if states is None:
            tagged.warn_of_no_states("there is nothing to align")
        self._covariates = Covariates.of(covariates)
        self._controlled, self._tagged = controls is not None, states is not None
        target: Target = None
        if self._controlled:
            settings = replace(settings, mix="same")
        elif y is not None and self._tagged and settings.mix == "auto":
            target = tagged.target_of(y, rows, "auto")
        joined, tags = self._joined(given, states, covariates)
        self._bounds: Bounds | None = None
        screened = self._screened(joined, tags, np.arange(rows), controls, target, sample_weight)
        learning, self._bounds = small_groups_rounded(screened.states), screened.bounds
        self._encoding = any_encoding(learning)
        filled = learning.total(lambda name, own: {name: self._encoding.summary(own)})
        summaries = {name: own.completed() for name, own in filled.items()}
        predictor = (
            None if target is None else learn(StatesInMemory(filled), settings=_LINEAR).predictor
        )
        preserved = np.flatnonzero(self._encoding.sources >= width).tolist()
        self._alignment = learn_alignment(StatesInMemory(summaries), settings, preserved, predictor)
        self._maps = {name: self._alignment.map(own, name) for name, own in summaries.items()}
        self.match_, self.summary_ = self._alignment.match, self._alignment.summary()
        _warn_of_refusals(self._maps)
        return self

    def transform(
        self,
        X: ArrayLike,
        states: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        controls: ArrayLike | None = None,
    ) -> Rows | pd.DataFrame:
        """The aligned rows. A state that is not among `states_` is aligned from its rows in `X`.

        Parameters
        ----------
        X, states, covariates
            As for `fit`.
        controls : (rows,) array of bool, optional
            Needed for new states, if `fit` had them.

        Returns
        -------
        (rows, features) array or data frame
            A data frame if `X` has categories or lists, and otherwise an array.
        """
        check_is_fitted(self)
        given = self._given(X, reset=False)
        joined, tags = self._joined(given, states, covariates)
        maps = self._maps | self._new_maps(joined, tags, controls)
        return self._like(X, given, self._applied(maps.__getitem__, joined, tags, given.rows))

    def fit_transform(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        states: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        controls: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Rows | pd.DataFrame:
        """`fit`, and then `transform` the same rows."""
        fitted = self.fit(X, y, states, covariates, controls, sample_weight)
        return fitted.transform(X, states, covariates, controls)

    def register(
        self,
        X: ArrayLike,
        states: ArrayLike,
        covariates: ArrayLike | None = None,
        controls: ArrayLike | None = None,
    ) -> Self:
        """Fix the maps of new states, so that their later rows can come one at a time.

        The pool and all earlier maps stay as they are.

        Parameters
        ----------
        X, states, covariates, controls
            As for `transform`.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        given = self._given(X, reset=False)
        joined, tags = self._joined(given, states, covariates)
        self._maps = self._maps | self._new_maps(joined, tags, controls)
        return self

    def inverse_transform(
        self, X: ArrayLike, states: ArrayLike | None = None, covariates: ArrayLike | None = None
    ) -> Rows | pd.DataFrame:
        """Aligned rows as they would be in the given states, which must be among `states_`.

        Parameters
        ----------
        X, states, covariates
            As for `transform`.

        Returns
        -------
        (rows, features) array or data frame
            A data frame if `X` has categories or lists, and otherwise an array.
        """
        check_is_fitted(self)
        if hasattr(self, "_roles"):
            given = self._given(X, reset=False)
        else:  # `transform` gave an array, whatever `fit` had
            given = inputs.Given(check_array(X, dtype=_FLOATS, ensure_all_finite="allow-nan"))
            if (width := given.rows.shape[1]) != self.n_features_in_:
                raise DataError(f"X has {width} features, not {self.n_features_in_}.")
        joined, tags = self._joined(given, states, covariates)
        out = self._applied(lambda name: self._known(name).inverse, joined, tags, given.rows)
        return self._like(X, given, out)

    def export(self, path: str | os.PathLike[str], state: object) -> None:
        """Write one state's map as a file that needs no lifestream.

        It takes and gives the features followed by any covariates.

        Parameters
        ----------
        path : str or path
            It ends in .npz or .onnx.
        state : str or number
            One of `states_`.
        """
        columns = [*inputs.column_names(self), *self._covariates.names]
        portable = Portable(columns, self._known(as_text(state)), encoding=self._encoding)
        Path(path).write_bytes(portable.encoded(os.fspath(path)))

    @property
    def states_(self) -> list[str]:
        return sorted(self._maps)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return inputs.with_gaps_and_sparse(tags)

    def _given(self, X: ArrayLike, *, reset: bool) -> inputs.Given:
        given = inputs.validated(self, X, reset=reset, dtype=_FLOATS)
        blocks.refuse_infinity(rows := blocks.dense(given.rows))
        return replace(given, rows=rows)

    def _joined(
        self, given: inputs.Given, states: ArrayLike | None, covariates: ArrayLike | None
    ) -> tuple[inputs.Given, Coded]:
        """The rows followed by their covariates, and each row's state."""
        joined = inputs.Given(self._covariates.after(given.rows, covariates), given.levels)
        if states is None and self._tagged:
            raise DataError("Align needs the state of each row: pass states=.")
        return joined, tagged.state_tags(states, len(given.rows))

    def _applied(
        self,
        maps: Callable[[str], Callable[[Rows], Array]],
        joined: inputs.Given,
        tags: Coded,
        like: Rows,
    ) -> Rows:
        out, encoding = np.empty_like(like), self._encoding
        for name, own in tagged.by_state(tags):
            rows = joined.rows[own]
            out[own] = encoding.decoded(maps(name)(encoding(rows)), rows)[:, : out.shape[1]]
        return out

    def _like(self, X: ArrayLike, given: inputs.Given, rows: Rows) -> Rows | pd.DataFrame:
        """The rows as a frame with the labels of `X`, if it has more than plain numbers."""
        if not hasattr(self, "_roles"):
            return rows
        frame = inputs.with_values(self, given.frame, rows)
        if isinstance(X, pd.DataFrame):
            frame.index, frame.columns = X.index, X.columns
        return frame

    def _known(self, name: str) -> StateMap:
        if name not in self._maps:
            raise DataError(f"State {name!r} has no map yet. Give its rows to `register` first.")
        return self._maps[name]

    def _screened(
        self,
        given: inputs.Given,
        tags: Coded,
        numbers: Rows,
        controls: ArrayLike | None,
        target: Target = None,
        weights: ArrayLike | None = None,
    ) -> Screened[StatesInMemory]:
        """The summaries of these rows, or of their controls. Warnings name rows by `numbers`."""
        if self._controlled:
            mask = np.asarray(controls)
            if mask.dtype != bool or mask.shape != (len(given.rows),):
                raise DataError("controls must hold True or False for each row, as in `fit`.")
            if lacking := [name for name, own in tagged.by_state(tags) if not mask[own].any()]:
                raise DataError(f"There are no control rows in {listed(lacking)}.")
            given, tags, numbers = given[mask], tags[mask], numbers[mask]
            weights = None if weights is None else np.asarray(weights)[mask]
        screened = tagged.screened(given, tags, target, weights, bounds=vars(self).get("_bounds"))
        columns = [*inputs.column_names(self), *self._covariates.names]
        warn(screened.oddities.notes(columns, lambda _, row: f"row {numbers[row]}"))
        return screened

    def _new_maps(
        self, given: inputs.Given, tags: Coded, controls: ArrayLike | None
    ) -> dict[str, StateMap]:
        """The maps of the states that have none yet. Only one is summarised at a time."""
        maps = {}
        mask = np.asarray(controls)
        whole = mask.shape == (len(given.rows),)
        for name, own in tagged.by_state(tags):
            if name not in self._maps:
                alone = tagged.state_tags(None, len(own), default=name)
                screened = self._screened(given[own], alone, own, mask[own] if whole else None)
                raw = screened.states.summaries[name]
                maps[name] = self._alignment.map(self._encoding.summary(raw).completed())
        _warn_of_refusals(maps)
        return maps


Align.__doc__ = documented(Align.__doc__, AlignParameters)


def _warn_of_refusals(maps: Mapping[str, StateMap]) -> None:
    warn(refusal_notes([name for name, found in maps.items() if found.refused]))
