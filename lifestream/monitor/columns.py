"""The test of each input column's level and spread, whichever directions the model keeps."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from lifestream.core.arrays import Array, axes
from lifestream.core.states import States, Summary
from lifestream.heldout import bounds
from lifestream.monitor.floor import LEAST_FLOOR
from lifestream.monitor.view import View

LEVEL = 0.0025
"""The chance that a harmless state has a novel level or spread in any column. A novel range has
as much again."""
_LEAST_CHANGE = np.sqrt(LEAST_FLOOR)
"""In standard deviations of a level, and in the logarithm of a spread."""
_GROSS = 5.0
"""In the pool's standard deviations. A column this far past every learning state is novel, even
if the states are too few for Student's limit to say so."""


def column_reach(states: float, tests: int) -> float:
    """How many standard deviations from the states' mean the next may lie, in each of the tests."""
    return bounds.reach(states, LEVEL / (2 * tests))


@dataclass(frozen=True, eq=False)
class ColumnLimits:
    """How each column's level and log spread varied over the learning states."""

    states: int
    rows: float
    """The harmonic mean of their sizes."""
    within: Array = axes("feature")
    """The mean variance within a state."""
    tails: Array = axes("feature")
    """The factor by which the column's kurtosis multiplies the sampling variance of its spread."""
    centre: Array = axes("statistic", "feature")
    variance: Array = axes("statistic", "feature")
    lowest: Array = axes("statistic", "feature")
    highest: Array = axes("statistic", "feature")

    @property
    def unit(self) -> Array:
        """Each column's standard deviation over the pool, or 1 if it has none."""
        total = self.within + self.variance[0] * (1 - 1 / self.states)
        return np.sqrt(np.where(total > 0, total, 1))

    def deviations(self, level: Array, variance: Array, rows: float) -> Array:
        """(statistic, column): a state's level and log spread, less the learning states' mean."""
        return np.array([level, _log_spread(variance, self.within, rows)]) - self.centre

    def noise(self, rows: float, added: Array | float) -> Array:
        """The sampling variance of both statistics, with what the order of rows `added`."""
        independent = np.array([np.ones_like(self.tails) / rows, self.tails / (2 * rows - 2)])
        return (independent + added) * [self.within, np.ones_like(self.within)]

    def limits(self, rows: float, added: Array | float) -> Array:
        """How large each of the `deviations` may be."""
        learned = self.noise(max(self.rows, 2), 0)
        smaller = np.maximum(self.noise(rows, added) - learned, 0)
        reach = column_reach(self.states, self.centre.size)
        certain = column_reach(np.inf, self.centre.size)
        # Only the variance between states is estimated from few values, and needs Student's reach.
        limits = np.sqrt(reach**2 * np.maximum(self.variance, learned) + certain**2 * smaller)
        scale = np.array([self.unit, np.ones_like(self.unit)])
        farthest = np.maximum(self.highest - self.centre, self.centre - self.lowest)
        gross = farthest + scale * [[_GROSS], [np.log(_GROSS)]] + certain * np.sqrt(smaller)
        return np.clip(limits, _LEAST_CHANGE * scale, gross)


def learn_column_limits(states: States, view: View) -> ColumnLimits | None:
    """Measure how each column varies between these states. None if they are fewer than two."""
    measured = states.total(partial(_measure, view), samples=True)
    if len(measured) < 2:
        return None
    names = sorted(measured)
    levels, variances, tails = np.array([measured[name] for name in names]).swapaxes(0, 1)
    rows = np.array([states.rows[name] for name in names], float)
    within = rows @ variances / rows.sum()
    values = np.array([levels, _log_spread(variances, within, rows[:, None])])
    return ColumnLimits(
        states=len(names),
        rows=float(1 / np.mean(1 / rows)),
        within=within,
        tails=np.maximum(tails.mean(axis=0), 1),
        centre=values.mean(axis=1),
        variance=values.var(axis=1, ddof=1),
        lowest=values.min(axis=1),
        highest=values.max(axis=1),
    )


def _log_spread(variance: Array, within: Array, rows: float | Array) -> Array:
    """The log of a spread over the usual one. Adding `1 / rows` keeps it finite for a constant."""
    return np.log(variance / np.where(within > 0, within, 1) + 1 / rows) / 2


def _measure(view: View, name: str, summary: Summary) -> dict[str, Array]:
    level, variance = view.columns(summary.moments)
    tails, x = np.ones_like(level), view.column_residuals(summary.sample)
    if len(x):
        squares = (x - x.mean(axis=0)) ** 2
        squares /= np.where(squares.any(axis=0), squares.mean(axis=0), 1)
        tails = squares.var(axis=0) / 2
    return {name: np.array([level, variance, tails])}
