"""Limits on the figures of windows, from the bounds that the monitor also uses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from lifestream.core.arrays import Array
from lifestream.heldout.bounds import correlation_time, reach

MIN_REFERENCE_WINDOWS = 10
_TAIL = 0.01
_LEAST_INDEPENDENT = 3.0
_SETTLED = 20
"""The independent levels that show a channel's range."""
_STEPWISE = 0.05
"""Of the variance of a level's changes, the share that the median one implies. A Gaussian walk's
is one, and it is far less if a few switches of regime make all the movement."""


@dataclass(frozen=True, eq=False)
class Limits:
    """The usual mean and range of some figures. A limit that is not known is infinite."""

    centre: Array
    lower: Array
    upper: Array

    @classmethod
    def of(cls, reference: Array, windows: int, chance: float, least_spread: float = 0) -> Limits:
        """Return limits that one of `windows` ordinary windows passes with `chance` on each side.

        `reference` has the figures of ordinary windows, in order, along its first axis.
        """
        limits = np.empty((3, *reference.shape[1:]))
        for figure in np.ndindex(reference.shape[1:]):
            values = reference[:, *figure]
            limits[:, *figure] = _limits(values[~np.isnan(values)], windows, chance, least_spread)
        return cls(*limits)

    def excess(self, figures: Array) -> Array:
        """Scale figures so that the limits are at −1 and 1. An unknown one gives 0."""
        offsets = np.nan_to_num(figures - self.centre)
        return offsets / np.where(offsets > 0, self.upper - self.centre, self.centre - self.lower)


def _limits(values: Array, windows: int, chance: float, least: float) -> tuple[float, float, float]:
    """Return the mean and Student's prediction limits, for as many values as are independent.

    The values are skewed, so each side gets the wider of the standard deviation and the one that
    its outer percentile implies. Rare switches of regime make tails exponential, so it also
    reaches as far as its outer tenth suggests.
    """
    if len(values) < MIN_REFERENCE_WINDOWS or not chance:
        return 0.0, -np.inf, np.inf
    centre, time, chance = values.mean(), correlation_time(values), chance / max(windows, 1)
    # Calm and restless spells make the spread uncertain, even where the values are uncorrelated.
    n = max(len(values) / max(time, correlation_time(np.abs(values - centre))), _LEAST_INDEPENDENT)
    spread = max(values.std() * np.sqrt(n / (n - 1)), least, 1e-9 * abs(centre), 1e-300)
    sides = []
    for offsets in centre - values, values - centre:
        tenth, percentile = np.quantile(offsets, [0.9, 1 - _TAIL])
        student = reach(n, chance) * max(spread, percentile / ndtri(1 - _TAIL))
        sides.append(
            max(student, tenth + (offsets[offsets >= tenth] - tenth).mean() * np.log(0.1 / chance))
        )
    return centre, centre - sides[0], centre + sides[1]


def wanders(levels: Array) -> bool:
    """Say whether a channel's level moves so slowly that its windows have not shown its range."""
    levels = levels[~np.isnan(levels)]
    if (time := correlation_time(levels)) == 1 or len(levels) / time >= _SETTLED:
        return False
    changes = np.abs(np.diff(levels))
    return bool((np.median(changes) / ndtri(0.75)) ** 2 > _STEPWISE * np.mean(changes**2))
