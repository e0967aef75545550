"""Columns that stick, start to vary, or take values far outside those that were learned."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Array, axes
from lifestream.core.features.encoding import Filled
from lifestream.core.moments import Moments
from lifestream.core.states import States, Summary
from lifestream.monitor.columns import column_reach
from lifestream.monitor.floor import LEAST_FLOOR
from lifestream.monitor.stretches import in_order
from lifestream.monitor.view import FEWEST_ROWS

_RARE = 0.005
"""The share of a state's values at each end that its range leaves out."""
_END = 0.1
"""The quantile that marks each end of a state's values."""
_FEWEST_FOR_ENDS = 50
_ASSUMED_RANGE = 4.0
"""In standard deviations each way: the least range, and the one assumed without sampled rows."""
_IMPOSSIBLE = 3.0
"""In widths of the learned range, beyond its ends."""
_FEWEST_IMPOSSIBLE = 3
_MUCH = 0.25
"""The share of a window for which a column must be stuck, or out of its range."""

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Ranges:
    """The values that each column took while learning, regardless of the target."""

    states: int
    """How many states had enough sampled rows to show their ends."""
    rows: float
    mean: Array = axes("feature")
    spread: Array = axes("feature")
    """Over the pool. 0 for a column that was constant."""
    longest_run: Array = axes("feature")
    """The most rows on end for which it may have held one value. Infinite if a whole state did."""
    reach: Array = axes("end", "feature")
    """How far below and above the mean its values went, in standard deviations, rounded up."""
    end_centre: Array = axes("end", "feature")
    end_variance: Array = axes("end", "feature")
    """How the states' 10th and 90th percentiles varied, in the same measure."""
    most_extreme: Array | None = axes("feature", default=None)
    """The largest share of extreme values that a learning state had."""

    def woken(self, moments: Moments) -> Mask:
        """Constant while learning, and varying now."""
        return (self.spread == 0) & ~is_constant(moments)

    def reset(self, moments: Moments) -> Mask:
        """Constant while learning, and at another value now."""
        mean = moments.mean[: moments.n_features]
        return (self.spread == 0) & (np.abs(mean - self.mean) > 1e-6 * np.abs(self.mean))

    def stuck(self, summary: Summary) -> Array:
        """The share of the rows for which each column held one value, if for too long; else 0."""
        constant, rows = is_constant(summary.moments), summary.moments.count
        longest = np.maximum(2 * self.longest_run, FEWEST_ROWS - 1)
        shares = np.where(constant & (rows > np.minimum(longest, self._whole)), 1.0, 0.0)
        order, _ = in_order(summary)
        if summary.sample is not None and len(order) >= FEWEST_ROWS:
            runs = _longest_runs(summary.sample.features[order], np.arange(len(order)))
            partly = (runs > 2 * longest) & (runs >= _MUCH * len(order))
            shares = np.maximum(shares, partly * runs / len(order))
        return shares

    @property
    def _whole(self) -> Array:
        """The rows past which a constant window is stuck, even without a run twice the longest.

        That is a learning state's size, or infinity if the column was constant in one of them.
        """
        return np.maximum(self.rows, self.longest_run)

    def impossible(self, summary: Summary) -> Array:
        """The share of each column's values that are impossible, if they are many; else 0.

        It is NaN where the moments prove that there are some, and no sample shows how many.
        """
        rows, extreme = summary.moments.count, _extreme_shares(summary)
        usual = 0 if self.most_extreme is None else self.most_extreme
        extreme *= extreme >= np.maximum(_FEWEST_IMPOSSIBLE / rows, 2 * (_RARE + usual))
        reach = np.maximum(self.reach, _ASSUMED_RANGE)
        fences = reach + _IMPOSSIBLE * reach.sum(axis=0)
        if summary.sample is None:
            marginal = summary.moments.marginal()
            distance = np.hypot(
                marginal.mean - self.mean, np.sqrt(marginal.covariance.diagonal().clip(0))
            )
            proven = (distance > fences.max(axis=0) * self.spread) & (self.spread > 0)
            return np.where(proven, np.nan, extreme)
        beyond = np.any(self._outwards(summary.sample.features) > fences[:, None], axis=0)
        counts, rows = beyond.sum(axis=0), len(beyond)
        many = counts >= max(min(_FEWEST_IMPOSSIBLE, rows), 2 * _RARE * rows)
        return many * counts / rows + extreme

    def out_of_range(self, summary: Summary, added: Array | float) -> Array:
        """The share of each column's values beyond the learned range, if it is novel; else 0.

        It is novel if that share is large, and that end of the values lies too far from where the
        learning states had it. This shows a small gain or offset in a column with a natural bound.
        """
        if self.states < 3 or summary.sample is None or len(summary.sample) < _FEWEST_FOR_ENDS:
            return np.zeros(len(self.mean))
        outwards = self._outwards(summary.sample.features)
        ends = np.quantile(outwards, 1 - _END, axis=1)
        # A quantile's sampling variance is that of a mean times about 3, for Gaussian rows.
        noise = 3 * (max(1 / outwards.shape[1] - 1 / self.rows, 0) + added)
        limit = column_reach(self.states, len(self.mean)) * np.sqrt(self.end_variance + noise)
        limit = np.maximum(limit, np.sqrt(LEAST_FLOOR))
        novel = ends > self.end_centre + limit
        shares = np.mean(outwards > self.reach[:, None], axis=1)
        return np.sum(shares * novel * (shares >= _MUCH), axis=0)

    def _outwards(self, X: Array) -> Array:
        return _outwards(X, self.mean, self.spread)


def is_constant(moments: Moments) -> Mask:
    """Which columns vary by no more than rounding."""
    m = moments.n_features
    mean = moments.mean[:m]
    between = moments.counts @ (moments.means[:, :m] - mean) ** 2
    variance = (moments.scatter.diagonal()[:m] + between) / moments.count
    return variance <= (max(moments.input_eps / 4, 1e-14) * mean) ** 2


def learn_ranges(states: States, mean: Array, spread: Array) -> Ranges:
    """Measure each column's range and longest run. `mean` and `spread` are the pool's."""
    measured = states.total(partial(_measure, mean, spread), samples=True)
    runs, reach, ends, extreme = zip(*(measured[name] for name in sorted(measured)), strict=True)
    seen = np.array([end for end in ends if end is not None] or [0 * reach[0]])
    return Ranges(
        states=len(seen),
        rows=float(np.median(list(states.rows.values()))),
        mean=mean,
        spread=spread,
        longest_run=np.max(runs, axis=0),
        reach=np.ceil(np.max(reach, axis=0) * 32) / 32,  # rounded, so that it is no row's value
        end_centre=seen.mean(axis=0),
        end_variance=seen.var(axis=0) * len(seen) / max(len(seen) - 1, 1),
        most_extreme=np.max(extreme, axis=0),
    )


def _extreme_shares(summary: Summary) -> Array:
    """For each feature, the share of the rows in which it is a gap for having been extreme."""
    if isinstance(summary, Filled):
        return summary.encoding.extreme_shares(summary, summary.moments.count)
    return np.zeros(summary.moments.n_features)


def _outwards(X: Array, mean: Array, spread: Array) -> Array:
    """(end, row, column): standardised values, negated for the lower end."""
    z = (X - mean) / np.where(spread > 0, spread, np.inf)
    return np.stack([-z, z])


def _measure(
    mean: Array, spread: Array, name: str, summary: Summary
) -> dict[str, tuple[Array, Array, Array | None, Array]]:
    moments, sample, ends = summary.moments, summary.sample, None
    order, places = in_order(summary)
    runs = np.full(len(mean), moments.count / 4)  # without rows, only a long run is too long
    if sample is None:
        marginal = moments.marginal()
        width = _ASSUMED_RANGE * np.sqrt(marginal.covariance.diagonal().clip(0))
        reach = _outwards(marginal.mean + np.array([-width, width]), mean, spread).max(axis=1)
    else:
        outwards = _outwards(sample.features, mean, spread)
        reach, end = np.quantile(outwards, [1 - _RARE, 1 - _END], axis=1)
        ends = end if len(sample) >= _FEWEST_FOR_ENDS else None
        if len(order):
            # Rows of several shards are interleaved here, which cuts their runs short.
            shards = max(round(moments.count / (places[-1] + 1)), 1)
            runs = _longest_runs(sample.features[order], places) * shards
    return {
        name: (np.where(is_constant(moments), np.inf, runs), reach, ends, _extreme_shares(summary))
    }


def _longest_runs(X: Array, places: NDArray[np.intp]) -> Array:
    """For each column, the most places that equal consecutive rows span."""
    changed = np.vstack([np.ones(X.shape[1], bool), X[1:] != X[:-1]])
    begun = np.maximum.accumulate(changed * places[:, None], axis=0)
    return (places[:, None] - begun).max(axis=0) + 1.0
