"""`Align`, the scikit-learn transformer that removes batch effects."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_array, check_is_fitted

from lifestream.adapt.aligning.alignment import Alignment
from lifestream.adapt.aligning.design import Design, chunks
from lifestream.adapt.aligning.learning import learn_alignment
from lifestream.adapt.aligning.rows import Block, Blocks, Draw, Draws, in_order
from lifestream.adapt.aligning.settings import AlignParameters, AlignSettings
from lifestream.adapt.aligning.state_map import StateMap
from lifestream.adapt.aligning.verdict import Verdict, judge
from lifestream.adapt.export import Export
from lifestream.core.arrays import Array, Rows
from lifestream.core.errors import DataError
from lifestream.core.features.encoding import any_encoding
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.options import documented
from lifestream.core.screening import Screened
from lifestream.core.states import StatesInMemory, add
from lifestream.core.summarising.kernel import Coded, Target
from lifestream.core.summarising.small_groups import small_groups_rounded
from lifestream.core.threads import blas_limited, in_partitions
from lifestream.core.wording import as_text, listed
from lifestream.estimators import blocks, inputs, state_column, tagged
from lifestream.estimators.base import warn
from lifestream.estimators.covariates import Covariates
from lifestream.estimators.pickling import Pickled
from lifestream_storage.batch import Labels, crossed
from lifestream_storage.roles import Roles

T = TypeVar("T")
_FLOATS = [np.float64, np.float32]
_NEEDED = {"states": True, "covariates": True, "order": True}
_ROUTED = _NEEDED | {"controls": True}
_BLOCK_NUMBERS = 1 << 20


@dataclass(frozen=True, eq=False)
class _Rows:
    """Rows in memory, followed by their covariates and run order, as an alignment's `Source`."""

    given: inputs.Given
    tags: Coded
    weights: Array
    target: Array

    def total(self, task: Callable[[Blocks], T], states: Collection[str] | None = None) -> T:
        def blocks_of(pieces: list[tuple[str, Rows]]) -> Blocks:
            for name, some in pieces:
                yield (
                    name,
                    Block(
                        self.given.rows.take(some, axis=0), self.weights[some], self.target[some]
                    ),
                )

        return reduce(add, self.in_parallel(lambda pieces: task(blocks_of(pieces)), states))

    def in_parallel(
        self, task: Callable[[list[tuple[str, Rows]]], T], states: Collection[str] | None = None
    ) -> list[T]:
        """`task` for each thread's share of the pieces: a state's name, and some of its rows."""
        rows, step = self.given.rows, max(_BLOCK_NUMBERS // self.given.rows.shape[1], 512)
        pieces = [
            (name, numbers[start : start + step])
            for name, numbers in tagged.by_state(self.tags)
            if states is None or name in states
            for start in range(0, len(numbers), step)
        ]
        most = min(len(pieces), rows.size // _BLOCK_NUMBERS)
        if most < 2:
            with blas_limited(1):
                return [task(pieces)]
        return in_partitions(lambda i, count: task(pieces[i::count]), most, rows.shape[1])

    def draws(self, states: Collection[str] | None = None) -> dict[str, Draw]:
        return in_order(self.total(Draws.of, states))


@dataclass(eq=False, repr=False)
class Align(AlignParameters, Pickled, OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Move each state's rows onto the pool of all states, in the user's own columns.

    The pool is frozen by `fit`. A state that comes later is aligned from its own rows.

    Parameters
    ----------
    {options}
    state_column : str or int, optional
        The name or position of the column of `X` that holds each row's state, in place of `states`.
        Use it with tools that pass on only `X`. The aligned rows come without it.

    Attributes
    ----------
    states_ : list of str
        The states whose maps are fixed: those of `fit` and of `register`.
    match_ : "means", "scales" or "covariance"
    summary_ : str
        What is matched, within what, and onto what.
    verdict_ : Verdict
        Whether it worked on the rows of `fit`: any `failures`, the variance that the state
        `explained` and the `mixing` before and after, the neighbours `kept`, and what is left in
        each of the `states`. Failures are also warned of.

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
    __metadata_request__inverse_transform: ClassVar = _NEEDED
    stored_as: ClassVar = "Align"
    _stored: ClassVar = {
        "_roles": Roles,
        "_covariates": Covariates,
        "_alignment": Alignment,
        "_maps": dict[str, StateMap],
        "verdict_": Verdict,
    }

    _: KW_ONLY
    state_column: str | int | None = None

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        states: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        controls: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> Self:
        """Learn the pool, and the map of each of these states.

        Parameters
        ----------
        X : (rows, features) array or data frame
        y : (rows,) array, optional
            Classes or numbers whose effects are to be kept. Later states need none.
        states : (rows,) or (rows, variables) array or data frame
            The state of each row. Several variables, such as plate and site, each get an effect.
        covariates : (rows,) or (rows, covariates) array or data frame, optional
            Numbers or text, such as age and sex, whose effects are to be kept. Every later call
            needs them too.
        controls : (rows,) array of bool, optional
            Only these rows are learned from, and are taken to be alike in every state.
        sample_weight : (rows,) array, optional
            A row counts as this many copies of itself.
        order : (rows,) array, optional
            The run order, by which each state drifts smoothly. Every later call needs it too.

        Returns
        -------
        self
        """
        settings = AlignSettings.of(self)
        X, states = state_column.split(self, X, states, reset=True)
        given = self._given(X, reset=True)
        if states is None:
            tagged.warn_of_no_states("there is nothing to align")
        self._covariates, self._tagged = Covariates.of(covariates), states is not None
        columns, width = (
            (*inputs.column_names(self), *self._covariates.sources),
            given.rows.shape[1],
        )
        design = Design(
            columns + ("order",) * (order is not None),
            tuple(range(width, len(columns))),
            None if order is None else len(columns),
            controlled=controls is not None,
            crossed=_has_several_columns(states),
        )
        rows = self._rows(design, given, states, covariates, order)
        rows, target = _of_controls(design, rows, controls), None
        if y is not None and self._tagged and settings.mix == "auto" and not design.controlled:
            target = tagged.target_of(y, len(given.rows), "auto")
            if isinstance(target, Coded):
                design, numbers = (
                    replace(design, classes=tuple(target.names)),
                    target.codes[:, None],
                )
            else:
                design, numbers = replace(design, targets=target.shape[1]), target
            rows = replace(rows, target=numbers.astype(float))
        screened = _screened(design, rows, np.arange(len(given.rows)), target, sample_weight)
        encoding = replace(any_encoding(small_groups_rounded(screened.states)), reference=None)
        design = replace(design, feature_map=FeatureMap(encoding), bounds=screened.bounds)
        del screened
        if sample_weight is not None:  # weights that sum to 1 must not count as a single row
            weights = np.asarray(sample_weight, float)
            rows = replace(
                rows, weights=rows.weights * weights / min(weights[weights > 0].mean(), 1)
            )
        draws = rows.draws()
        self._alignment, effects = learn_alignment(rows, draws, design, settings)
        self._maps = self._alignment.maps(effects)
        self.match_, self.summary_ = self._alignment.match, self._alignment.summary()
        self.verdict_ = judge(self._alignment, self._maps, effects.refused, draws)
        warn([*self.verdict_.failures, *self._alignment.notes])
        return self

    def transform(
        self,
        X: ArrayLike,
        states: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        controls: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> Rows | pd.DataFrame:
        """The aligned rows. A state that is not among `states_` is aligned from its rows in `X`.

        Parameters
        ----------
        X, states, covariates, order
            As for `fit`.
        controls : (rows,) array of bool, optional
            Needed for new states, if `fit` had them.

        Returns
        -------
        (rows, features) array or data frame
            A data frame if `X` has categories or lists, and otherwise an array.
        """
        given, rows, maps = self._mapped(X, states, covariates, controls, order)
        return self._like(X, given, self._applied(maps.__getitem__, rows, given.rows))

    def fit_transform(
        self,
        X: ArrayLike,
        y: ArrayLike | None = None,
        states: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        controls: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> Rows | pd.DataFrame:
        """`fit`, and then `transform` the same rows."""
        fitted = self.fit(X, y, states, covariates, controls, sample_weight, order)
        return fitted.transform(X, states, covariates, controls, order)

    def register(
        self,
        X: ArrayLike,
        states: ArrayLike,
        covariates: ArrayLike | None = None,
        controls: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> Self:
        """Fix the maps of new states, so that their later rows can come one at a time.

        The pool and all earlier maps stay as they are.

        Parameters
        ----------
        X, states, covariates, controls, order
            As for `transform`.

        Returns
        -------
        self
        """
        self._maps = self._mapped(X, states, covariates, controls, order)[2]
        return self

    def judge(
        self,
        X: ArrayLike,
        states: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        controls: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> Verdict:
        """Whether aligning these rows works, as `verdict_` says of those of `fit`.

        Parameters
        ----------
        X, states, covariates, controls, order
            As for `transform`. To see how a new state mixes, give rows of other states too.

        Returns
        -------
        Verdict
        """
        _, rows, maps = self._mapped(X, states, covariates, controls, order)
        refused = {name: "they could not be aligned safely" for name in maps if maps[name].refused}
        return judge(
            self._alignment, maps, refused, rows.draws(), self._maps.keys() <= set(rows.tags.names)
        )

    def describe(
        self,
        X: ArrayLike,
        states: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        controls: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Each row's type, and how unlike the pool it is once aligned.

        Parameters
        ----------
        X, states, covariates, controls, order
            As for `transform`.

        Returns
        -------
        data frame
            `type` is a number, or a class of `y`. `unlike` is the root mean square distance from
            the type's mean, in standard deviations, and so is about 1 for a usual row.
        """
        _, rows, maps = self._mapped(X, states, covariates, controls, order)
        aligned = self._applied(maps.__getitem__, rows, rows.given.rows)
        types, unlike = self._alignment.described(aligned)
        index = X.index if isinstance(X, pd.DataFrame) else None
        return pd.DataFrame({"type": types, "unlike": unlike}, index)

    def inverse_transform(
        self,
        X: ArrayLike,
        states: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        order: ArrayLike | None = None,
    ) -> Rows | pd.DataFrame:
        """Aligned rows as they would be in the given states, which must be among `states_`.

        Parameters
        ----------
        X, states, covariates, order
            As for `transform`.

        Returns
        -------
        (rows, features) array or data frame
            A data frame if `X` has categories or lists, and otherwise an array.
        """
        check_is_fitted(self)
        X, states = state_column.split(self, X, states)
        if hasattr(self, "_roles"):
            given = self._given(X, reset=False)
        else:  # `transform` gave an array, whatever `fit` had
            given = inputs.Given(check_array(X, dtype=_FLOATS, ensure_all_finite="allow-nan"))
            if (width := given.rows.shape[1]) != self.n_features_in_:
                raise DataError(f"X has {width} features, not {self.n_features_in_}.")
        rows = self._rows(self._alignment.design, given, states, covariates, order)
        out = self._applied(lambda name: self._known(name).inverse, rows, given.rows)
        return self._like(X, given, out)

    def export(self, path: str | os.PathLike[str], state: object) -> None:
        """Write one state's map as a file that needs no lifestream.

        It takes and gives the features, followed by any covariates and run order.

        Parameters
        ----------
        path : str or path
            It ends in .npz or .onnx.
        state : str or number
            One of `states_`.
        """
        design = self._alignment.design
        columns = [*inputs.column_names(self), *self._covariates.names]
        columns += design.columns[len(columns) :]
        state_map = self._known(as_text(state))
        export = Export(os.fspath(path), columns, design.feature_map.encoding)
        Path(path).write_bytes(export.alignment(state_map))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Rows:
        """The names of the aligned columns, among which the `state_column` is not."""
        if input_features is not None and np.size(input_features) > self.n_features_in_:
            input_features = np.delete(input_features, vars(self).get("_state_place", []))
        return super().get_feature_names_out(input_features)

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

    def _rows(
        self,
        design: Design,
        given: inputs.Given,
        states: ArrayLike | None,
        covariates: ArrayLike | None,
        order: ArrayLike | None,
    ) -> _Rows:
        """Rows that have a level of a covariate that is not known get no weight."""
        X, count = self._covariates.after(given.rows, covariates), len(given.rows)
        weights = np.isfinite(X[:, given.rows.shape[1] :]).all(axis=1).astype(float)
        if (order is None) != (design.order is None):
            raise DataError("order must be given if, and only if, `fit` had it.")
        if order is not None:
            X = np.hstack([X, _order_column(order, count)])
        if states is None and self._tagged:
            raise DataError("Align needs the state of each row: pass states=.")
        if design.crossed:
            parts = [tagged.state_tags(one, count) for _, one in pd.DataFrame(states).items()]
            joined = crossed([Labels(part.codes, tuple(part.names)) for part in parts])
            tags = Coded(joined.codes, joined.names)
        else:
            tags = tagged.state_tags(states, count)
        return _Rows(inputs.Given(X, given.levels), tags, weights, np.empty((count, 0)))

    def _mapped(
        self,
        X: ArrayLike,
        states: ArrayLike | None,
        covariates: ArrayLike | None,
        controls: ArrayLike | None,
        order: ArrayLike | None,
    ) -> tuple[inputs.Given, _Rows, dict[str, StateMap]]:
        """The rows, and the fixed maps together with those of any new states among them."""
        check_is_fitted(self)
        X, states = state_column.split(self, X, states)
        alignment, given = self._alignment, self._given(X, reset=False)
        rows = self._rows(design := alignment.design, given, states, covariates, order)
        if not (new := set(rows.tags.names) - self._maps.keys()):
            return given, rows, self._maps
        rows = _of_controls(design, rows, controls, new)
        draws = rows.draws(new)
        for name, numbers in tagged.by_state(rows.tags):
            if name in new and design.fences(draws[name]):
                _screened(design, rows, numbers)
        maps = alignment.maps(effects := alignment.later(rows, draws))
        warn(judge(alignment, maps, effects.refused, draws, whole_pool=False).failures)
        return given, rows, self._maps | maps

    def _applied(
        self, maps: Callable[[str], Callable[[Rows], Array]], rows: _Rows, like: Rows
    ) -> Rows:
        out, feature_map = np.empty_like(like, order="C"), self._alignment.design.feature_map

        def apply(pieces: list[tuple[str, Rows]]) -> None:
            for name, numbers in pieces:
                for some in chunks(len(numbers), rows.given.rows.shape[1]):
                    moved = feature_map.moved(
                        maps(name), rows.given.rows.take(numbers[some], axis=0)
                    )
                    out[numbers[some]] = moved[:, : out.shape[1]]

        rows.in_parallel(apply)
        return out

    def _like(self, X: ArrayLike, given: inputs.Given, rows: Rows) -> Rows | pd.DataFrame:
        """The rows as a frame with the labels of `X`, if it has more than plain numbers."""
        if not hasattr(self, "_roles"):
            return rows
        frame = inputs.with_values(self, given.frame, rows)
        if isinstance(X, pd.DataFrame):
            frame.index, frame.columns = X.index, state_column.split(self, X, None)[0].columns
        return frame

    def _known(self, name: str) -> StateMap:
        if name not in self._maps:
            raise DataError(f"State {name!r} has no map yet. Give its rows to `register` first.")
        return self._maps[name]


Align.__doc__ = documented(Align.__doc__, AlignParameters)


def _has_several_columns(states: Any) -> bool:
    shape = np.shape(states)
    return len(shape) == 2 and shape[-1] > 1


def _order_column(order: Any, rows: int) -> Array:
    """(rows, 1) numbers. Times count in seconds."""
    values = pd.Series(np.ravel(order)).infer_objects()
    if values.dtype.kind == "M":
        values = (values - pd.Timestamp(0, tz=values.dt.tz)).dt.total_seconds()
    tagged.require_length("order", values.to_numpy(), rows)
    return np.asarray(check_array(values.to_frame(), dtype=float, input_name="order"))


def _of_controls(
    design: Design, rows: _Rows, controls: ArrayLike | None, states: Collection[str] | None = None
) -> _Rows:
    """The rows with no weight on any but the controls, which these states must have."""
    if not design.controlled:
        return rows
    mask = np.asarray(controls)
    if mask.dtype != bool or mask.shape != rows.weights.shape:
        raise DataError("controls must hold True or False for each row, as in `fit`.")
    lacking = [name for name, own in tagged.by_state(rows.tags) if not mask[own].any()]
    if lacking := [name for name in lacking if states is None or name in states]:
        raise DataError(f"There are no control rows in {listed(lacking)}.")
    return replace(rows, weights=rows.weights * mask)


def _screened(
    design: Design,
    rows: _Rows,
    numbers: Rows,
    target: Target = None,
    weights: ArrayLike | None = None,
) -> Screened[StatesInMemory]:
    """The summaries of the rows with these numbers. It warns of their extreme values."""
    given, tags = rows.given, rows.tags
    if len(numbers) < len(given.rows):
        given, tags = given[numbers], tags[numbers]
    with design.small_products() if given.rows.size < _BLOCK_NUMBERS else nullcontext():
        screened = tagged.screened(given, tags, target, weights, bounds=design.bounds)
    warn(screened.oddities.notes(design.columns, lambda _, row: f"row {numbers[row]}"))
    return screened
