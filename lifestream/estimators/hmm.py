"""`NonparametricHMM`, a hidden Markov model with emission densities of any shape."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from lifestream.core.errors import DataError, LifestreamWarning
from lifestream.core.options import documented
from lifestream.hmm import watch
from lifestream.hmm.chunks import Floats
from lifestream.hmm.explicit import ExplicitModel, require_states
from lifestream.hmm.fitting import Fit, fit
from lifestream.hmm.model import Filtered
from lifestream.hmm.polish import stream_expectations
from lifestream.hmm.predictive import Predictive
from lifestream.hmm.profile import WINDOW_ROWS, profile
from lifestream.hmm.running import Running
from lifestream.hmm.series import Series
from lifestream.hmm.settings import Parameters, Settings
from lifestream.hmm.watch import StreamCheck


class NonparametricHMM(Parameters, BaseEstimator):
    """A hidden Markov model of one channel, learned from one pass over it.

    Every method takes the series `X` as an array of shape (rows,) or (rows, 1), in time order.
    Memory-mapped, Zarr and Dask arrays are read a part at a time. NaN is a missing value.
    `lengths` gives the rows of each of several sequences that lie end to end, as in hmmlearn.

    Parameters
    ----------
    {options}

    Attributes
    ----------
    n_states_ : int
    transmat_ : (n_states_, n_states_) array
        Row `i` is the distribution of the state that follows state `i`, as in hmmlearn.
    startprob_ : (n_states_,) array
    emissions_ : Predictive
        Each state's `density` between the `edges`, with its `mean`, `mode` and `quantiles`.
        States are numbered by rising mean.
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

    def fit(self, X: Any, lengths: ArrayLike | None = None) -> Self:
        """Learn the model, forgetting any earlier one."""
        settings, series = self._settings(), Series(X, lengths)
        running = Running().extended(series)
        recent, expect = running.recent.split(), partial(stream_expectations, chunks=series)
        solved = fit(running.triples(), settings, recent, recent, expect)
        self._running: Running = running
        self._solved: Fit | None = solved
        _warn(watch.cautions(profile(solved.model, recent).scores))
        return self

    def partial_fit(self, X: Any, lengths: ArrayLike | None = None) -> Self:
        """Add rows that follow on from those seen so far, or new sequences if `lengths` is given.

        The model is solved when a result is next needed. The cells freeze once 100,000 rows have
        been seen, so those rows should show the range of the series.
        """
        if self._settings().refine:
            raise DataError("Refining reads every row again, so it needs `fit`. Set refine=0.")
        self._running = getattr(self, "_running", Running()).extended(Series(X, lengths))
        self._solved = None
        return self

    def predict(
        self,
        X: Any,
        lengths: ArrayLike | None = None,
        *,
        statistic: Literal["mean", "mode"] = "mean",
    ) -> Floats:
        """Predict each value from those before it: element `t` uses only `X[:t]`."""
        if statistic not in ("mean", "mode"):
            raise DataError(f"The statistic must be 'mean' or 'mode', not {statistic!r}.")
        return self._each_row(
            X, lengths, lambda rows: rows.mean if statistic == "mean" else rows.predictive.mode
        )

    def predict_quantiles(
        self, X: Any, levels: ArrayLike = (0.05, 0.5, 0.95), lengths: ArrayLike | None = None
    ) -> Floats:
        """Return quantiles of each value given those before it, of shape (rows, levels)."""
        return self._each_row(X, lengths, lambda rows: rows.predictive.quantiles(levels))

    def predict_density(self, X: Any, lengths: ArrayLike | None = None) -> Predictive:
        """Return the whole density of each value given those before it, at 1 KiB a row."""
        probabilities = self._each_row(X, lengths, lambda rows: rows.predictive.probabilities)
        return Predictive(self._fit.model.cells, probabilities)

    def forecast(self, X: Any, steps: int = 1) -> Predictive:
        """Return the `density`, `mean`, `mode` and `quantiles` of each of the steps after `X`."""
        return self._fit.model.forecast(Series(X), steps)

    def score_samples(self, X: Any, lengths: ArrayLike | None = None) -> Floats:
        """Return the log-density of each value given those before it, and NaN where missing."""
        return self._each_row(X, lengths, lambda rows: rows.log_density)

    def score(self, X: Any, lengths: ArrayLike | None = None) -> float:
        """Return the log of the joint density of the values."""
        return self._fit.model.log_likelihood(Series(X, lengths))

    def predict_proba(self, X: Any, lengths: ArrayLike | None = None) -> Floats:
        """Return each row's probability of each state given the whole series, (rows, states)."""
        series = Series(X, lengths)
        return _gather(series, (posterior for _, posterior in self._explicit.smooth(series)))

    def decode(self, X: Any, lengths: ArrayLike | None = None) -> NDArray[np.intp]:
        """Return the likeliest hidden state of each row, given the whole series."""
        series = Series(X, lengths)
        return _gather(series, (rows.argmax(axis=1) for _, rows in self._explicit.smooth(series)))

    def sample(
        self, n_samples: int = 1, random_state: int | np.random.Generator | None = None
    ) -> tuple[Floats, NDArray[np.intp]]:
        """Draw a series from the model, and return its values and its hidden states."""
        return self._explicit.sample(n_samples, np.random.default_rng(random_state))

    def check(
        self,
        X: Any,
        lengths: ArrayLike | None = None,
        *,
        reference: Any = None,
        window: int = WINDOW_ROWS,
        block: int | None = None,
        level: float = watch.LEVEL,
    ) -> StreamCheck:
        """Judge a new series: its `verdict` is "ok", "anomaly", "drift" or "too_few_rows".

        Parameters
        ----------
        reference : array, optional
            The series to compare with. By default, the last 250,000 rows that were learned from.
        window : int
            Values in each window of the anomaly score.
        block : int, optional
            Rows that the permutation test moves together. By default ten times the model's
            memory, and at least 250.
        level : float
            The chance of a false alarm that each of the two tests aims for.
        """
        solved = self._fit
        usual = self._running.recent.split() if reference is None else Series(reference)
        baseline = watch.Reference.of(profile(solved.model, usual, window, block))
        return watch.judge(solved.model, solved.bandwidth, baseline, Series(X, lengths), level)

    @property
    def n_states_(self) -> int:
        return self._fit.model.n_states

    @property
    def transmat_(self) -> Floats:
        return self._explicit.transition.T.copy()

    @property
    def startprob_(self) -> Floats:
        return self._explicit.initial.copy()

    @property
    def emissions_(self) -> Predictive:
        return self._explicit.emissions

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
        return hasattr(self, "_running")

    def _settings(self) -> Settings:
        return Settings.of(self)

    @property
    def _fit(self) -> Fit:
        check_is_fitted(self)
        if self._solved is None:
            recent = self._running.recent.split()
            self._solved = fit(self._running.triples(), self._settings(), recent, recent)
        return self._solved

    @property
    def _explicit(self) -> ExplicitModel:
        return require_states(self._fit.model)

    def _each_row(
        self, X: Any, lengths: ArrayLike | None, read: Callable[[Filtered], Floats]
    ) -> Floats:
        model, series, outside = self._fit.model, Series(X, lengths), 0

        def parts() -> Iterator[Floats]:
            nonlocal outside
            for filtered in model.filter(series):
                outside += model.cells.count_outside(filtered.chunk.values)
                yield read(filtered)

        result = _gather(series, parts())
        _warn(watch.range_cautions(outside / series.rows), stacklevel=4)
        return result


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


def _warn(cautions: list[str], stacklevel: int = 3) -> None:
    for caution in cautions:
        warnings.warn(caution, LifestreamWarning, stacklevel=stacklevel)
