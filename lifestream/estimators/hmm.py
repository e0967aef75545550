"""`NonparametricHMM`, a hidden Markov model with emission densities of any shape."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from lifestream.core.errors import DataError
from lifestream.core.options import documented
from lifestream.core.wording import counted
from lifestream.estimators.base import SolvedOnDemand, warn
from lifestream.estimators.pickling import Pickled
from lifestream.hmm.channels.fitting import check_settings
from lifestream.hmm.channels.model import JointModel
from lifestream.hmm.checks import watch
from lifestream.hmm.checks.profile import WINDOW_ROWS, profile
from lifestream.hmm.checks.watch import Reference, StreamCheck
from lifestream.hmm.chunks import Floats
from lifestream.hmm.describing import Regime, describe, regime_names
from lifestream.hmm.explicit import ExplicitModel
from lifestream.hmm.fitting import Fit
from lifestream.hmm.model import Filtered
from lifestream.hmm.polish import stream_expectations
from lifestream.hmm.predictive import Densities
from lifestream.hmm.regimes.sample import SeriesSample
from lifestream.hmm.running import Running, RunningChannels
from lifestream.hmm.series import Series
from lifestream.hmm.settings import Parameters, Settings
from lifestream.hmm.spectral import SpectralModel


@dataclass(frozen=True, eq=False)
class _Learned:
    """All that an estimator knows."""

    running: Running | RunningChannels
    row_shape: tuple[int, ...]
    names: tuple[str, ...]
    solved: Fit | None = None
    current: bool = False
    """Whether `solved` covers every row."""
    withheld: Reference | None = None
    """What `check` compares with, for the rows that pickling dropped."""


@dataclass(frozen=True, eq=False)
class _StoredFit(Fit):
    """Tells the codec which kinds of model there are."""

    model: ExplicitModel | JointModel | SpectralModel


@dataclass(frozen=True, eq=False)
class _StoredLearned(_Learned):
    solved: _StoredFit | None = None


class NonparametricHMM(Parameters, SolvedOnDemand, Pickled, BaseEstimator):
    """A hidden Markov model of one channel or several, learned from one pass over them.

    Every method takes the series `X` as an array or frame of shape (rows,) or (rows, channels), in
    time order. With several channels, each prediction gains a channel axis after that of the rows.
    Memory-mapped, Zarr and Dask arrays are read a part at a time. NaN is a missing value.
    `lengths` gives the rows of each of several sequences that lie end to end, as in hmmlearn.

    A pickle or a deep copy holds counts and means, and no rows. Making one freezes the cells.

    Parameters
    ----------
    {options}

    Attributes
    ----------
    n_states_ : int
    transmat_ : (n_states_, n_states_) array
        Row `i` is the distribution of the state that follows state `i`, as in hmmlearn.
    startprob_ : (n_states_,) array
    regimes_ : tuple of Regime
        Each state's share, its mean stay and, among several channels, what sets it apart.
    emissions_ : Predictive or JointPredictive
        Each state's `density` between the `edges`, with its `mean`, `mode` and `quantiles`.
        States are numbered by rising mean for one channel, and by falling share for several.
    bandwidth_ : float
    singular_values_ : array
        Of the density of consecutive pairs. Those well above `noise_` count the states.
    noise_ : float

    Examples
    --------
    >>> import numpy as np
    >>> regime = np.arange(4000) // 50 % 2
    >>> series = np.random.default_rng(0).exponential(size=4000) + 5 * regime
    >>> hmm = NonparametricHMM(n_states=2).fit(series)
    >>> bool(np.mean(hmm.decode(series) == regime) > 0.99)
    True
    """

    stored_as: ClassVar = "NonparametricHMM"
    _stored: ClassVar = {"_learned": _StoredLearned}

    def fit(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Self:
        """Learn the model, forgetting any earlier one."""
        settings, series = self._settings(), Series(X, lengths)
        learned = self._empty(series)
        running = learned.running.extended(series)
        solved = running.solve(settings, None, partial(stream_expectations, chunks=series))
        self._learned: _Learned = replace(learned, running=running, solved=solved, current=True)
        warn(watch.cautions(profile(solved.model, running.recent.split()).scores))
        return self

    def partial_fit(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Self:
        """Add rows that follow on from those seen so far, or new sequences if `lengths` is given.

        The model is solved when a result is next needed. The cells freeze once 100,000 rows have
        been seen, so those rows should show the range of the series.
        """
        if self._settings().refine:
            raise DataError("Refining reads every row again, so it needs `fit`. Set refine=0.")
        learned = self._learned if hasattr(self, "_learned") else self._empty(Series(X, lengths))
        running = learned.running.extended(_read(learned, X, lengths))
        self._learned = replace(learned, running=running, current=False)
        return self

    def predict(
        self,
        X: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        statistic: Literal["mean", "mode"] = "mean",
    ) -> Floats:
        """Predict each value from those before it: element `t` uses only `X[:t]`.

        Parameters
        ----------
        X, lengths
            The series.
        statistic : "mean" or "mode"
            Which value of the predictive density to give.

        Returns
        -------
        (rows,) or (rows, channels) array
        """
        if statistic not in ("mean", "mode"):
            raise DataError(f"The statistic must be 'mean' or 'mode', not {statistic!r}.")
        return self._each_row(
            X, lengths, lambda rows: rows.mean if statistic == "mean" else rows.predictive.mode
        )

    def predict_quantiles(
        self, X: ArrayLike, levels: ArrayLike = (0.05, 0.5, 0.95), lengths: ArrayLike | None = None
    ) -> Floats:
        """Return quantiles of each value, given those before it.

        Parameters
        ----------
        X, lengths
            The series.
        levels : (levels,) array
            Probabilities, from 0 to 1.

        Returns
        -------
        (rows, levels) or (rows, channels, levels) array
        """
        return self._each_row(X, lengths, lambda rows: rows.predictive.quantiles(levels))

    def predict_density(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Densities:
        """Return the whole density of each value given those before it, at 1 KiB a value."""
        return self._fit.model.predictive(
            self._each_row(X, lengths, lambda rows: rows.beliefs[:-1])
        )

    def forecast(self, X: ArrayLike, steps: int = 1) -> Densities:
        """Return the `density`, `mean`, `mode` and `quantiles` of each of the steps after `X`."""
        return self._fit.model.forecast(self._series(X), steps)

    def score_samples(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Floats:
        """Return the log-density of each row given those before it, and NaN for an empty row."""
        return self._each_row(X, lengths, lambda rows: rows.log_density)

    def score(self, X: ArrayLike, lengths: ArrayLike | None = None) -> float:
        """Return the log of the joint density of the values."""
        return self._fit.model.log_likelihood(self._series(X, lengths))

    def predict_proba(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Floats:
        """Return each row's probability of each state given the whole series, (rows, states)."""
        series = self._series(X, lengths)
        return _gather(series, (posterior for _, posterior in self._fit.regimes.smooth(series)))

    def decode(self, X: ArrayLike, lengths: ArrayLike | None = None) -> NDArray[np.intp]:
        """Return the likeliest hidden state of each row, given the whole series."""
        series = self._series(X, lengths)
        return _gather(
            series, (rows.argmax(axis=1) for _, rows in self._fit.regimes.smooth(series))
        )

    def sample(
        self, n_samples: int = 1, random_state: int | np.random.Generator | None = None
    ) -> tuple[Floats, NDArray[np.intp]]:
        """Draw a series from the model.

        Parameters
        ----------
        n_samples : int
            Its number of rows.
        random_state : int or Generator, optional

        Returns
        -------
        values : (n_samples,) or (n_samples, channels) array
        states : (n_samples,) array of int
        """
        return self._fit.regimes.sample(n_samples, np.random.default_rng(random_state))

    def check(
        self,
        X: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        reference: ArrayLike | None = None,
        window: int = WINDOW_ROWS,
        block: int | None = None,
        level: float = watch.LEVEL,
    ) -> StreamCheck:
        """Judge a new series: its `verdict` is "ok", "anomaly", "drift" or "too_few_rows".

        Parameters
        ----------
        X, lengths
            The new series.
        reference : array, optional
            The series to compare with. By default, up to 250,000 rows that were learned from.
            A model that has been pickled needs one for any `window` or `block` of your own.
        window : int
            Values in each window of the anomaly score.
        block : int, optional
            Rows that the permutation test moves together. By default ten times the model's
            memory, and at least 250.
        level : float
            The chance of a false alarm that each of the two tests aims for.

        Returns
        -------
        StreamCheck
        """
        solved = self._fit
        if reference is None:
            usual = self._reference(window, block)
        else:
            usual = Reference.of(profile(solved.model, self._series(reference), window, block))
        return watch.judge(solved.model, solved.bandwidth, usual, self._series(X, lengths), level)

    @property
    def n_states_(self) -> int:
        return (self._fit.lasting or self._fit.model).n_states

    @property
    def regimes_(self) -> tuple[Regime, ...]:
        model = self._fit.regimes
        return describe(model, regime_names(range(model.n_states)), self._channels)

    @property
    def transmat_(self) -> Floats:
        return self._fit.regimes.transition.T.copy()

    @property
    def startprob_(self) -> Floats:
        return self._fit.regimes.initial.copy()

    @property
    def emissions_(self) -> Densities:
        return self._fit.regimes.emissions

    @property
    def bandwidth_(self) -> float:
        return self._fit.bandwidth

    @property
    def singular_values_(self) -> Floats:
        return self._fit.singular_values

    @property
    def noise_(self) -> float:
        return self._fit.noise

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_learned")

    def _attributes_to_pickle(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k != "_learned"}
        if not hasattr(self, "_learned"):
            return state
        try:
            usual = self._reference(WINDOW_ROWS, None)
        except DataError as error:
            warn([f"The estimator is saved unfitted, as it has no model yet. {error}"])
            return state
        running = self._learned.running.without_rows()
        return state | {"_learned": replace(self._learned, running=running, withheld=usual)}

    def _settings(self) -> Settings:
        return Settings.of(self)

    def _empty(self, series: Series) -> _Learned:
        if not series.row_shape:
            return _Learned(Running(), (), ())
        check_settings(self._settings())
        running = RunningChannels(SeriesSample.empty(series.row_shape))
        return _Learned(running, series.row_shape, series.names)

    def _series(self, X: ArrayLike, lengths: ArrayLike | None = None) -> Series:
        check_is_fitted(self)
        return _read(self._learned, X, lengths)

    def _reference(self, window: int, block: int | None) -> Reference:
        model = self._fit.model
        rows, withheld = self._learned.running.recent.split(), self._learned.withheld
        if withheld is None:
            return Reference.of(profile(model, rows, window, block))
        if window != withheld.window or block not in (None, withheld.block):
            raise DataError(
                f"A pickled model keeps no rows, only windows of {withheld.window} and blocks of "
                f"{withheld.block:,}. For other sizes, pass an ordinary series as `reference`."
            )
        return withheld.followed_by(Reference.of(profile(model, rows, window, withheld.block)))

    @property
    def _channels(self) -> tuple[str, ...]:
        return self._learned.names or tuple(f"x{i}" for i in range(self._fit.model.units.size))

    @property
    def _fit(self) -> Fit:
        check_is_fitted(self)
        learned = self._learned
        if learned.solved is not None and learned.current:
            return learned.solved
        solved = learned.running.solve(self._settings(), learned.solved)
        self._learned = replace(learned, solved=solved, current=True)
        return solved

    def _each_row(
        self, X: ArrayLike, lengths: ArrayLike | None, read: Callable[[Filtered], Floats]
    ) -> Floats:
        model, series, outside = self._fit.model, self._series(X, lengths), 0

        def parts() -> Iterator[Floats]:
            nonlocal outside
            for filtered in model.filter(series):
                outside += model.cells.count_outside(filtered.chunk.values)
                yield read(filtered)

        result = _gather(series, parts())
        warn(watch.range_cautions(outside / series.rows))
        return result


def _read(learned: _Learned, X: ArrayLike, lengths: ArrayLike | None) -> Series:
    series = Series(X, lengths, learned.names)
    if series.row_shape != learned.row_shape:
        expected, given = math.prod(learned.row_shape), math.prod(series.row_shape)
        raise DataError(
            f"The model has {counted(expected, 'channel')}, and the series has {given:,}."
        )
    return series


def _gather(series: Series, parts: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """Join the parts without ever holding them twice."""
    result, row = None, 0
    for part in parts:
        if result is None:
            result = np.empty((series.rows, *part.shape[1:]), dtype=part.dtype)
        result[row : row + len(part)] = part
        row += len(part)
    if result is None:
        raise DataError("The series is empty.")
    return result


NonparametricHMM.__doc__ = documented(NonparametricHMM.__doc__, Parameters)
