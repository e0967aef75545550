"""What each column usually does at each hour of the day or of the week."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lifestream.core.arrays import Array, axes
from lifestream.core.sample import Sample

DAY, WEEK = 24, 168
_FEWEST_ROWS = 5
"""An hour with fewer has no mean of its own, which would be noisy and give its rows away."""
_USEFUL = 0.8
"""A profile is used if it leaves at most this share of the held-out squared error."""


@dataclass(frozen=True, eq=False)
class Calendar:
    """The columns that follow the clock, and their usual course."""

    period: int
    """In hours."""
    columns: Any = axes("timed")
    profile: Array = axes("hour", "timed")
    """For each hour of the week. NaN where the learning rows had too few at that time of day."""

    @classmethod
    def of(cls, sums: Array, period: int, columns: Any) -> Calendar:
        """From `hourly_sums`. An hour of the week with few rows takes that of the day."""
        profile = np.full((WEEK, len(columns)), np.nan)
        for length in sorted({DAY, period}):
            folded = np.tile(
                sums.reshape(-1, length, sums.shape[1]).sum(axis=0), (WEEK // length, 1)
            )
            enough = folded[:, -1] >= _FEWEST_ROWS
            profile[enough] = folded[enough][:, columns] / folded[enough, -1:]
        return cls(period, columns, profile)

    def residuals(self, values: Array, hours: Any) -> Array:
        """The rows' timed columns less their profile, or NaN if it lacks most of these hours.

        Clocks change twice a year, so the profile is moved by an hour if that fits better.
        """
        known = np.isfinite(self.profile[:, 0])
        if known[hours].mean() < 0.5:
            return np.full((len(hours), len(self.columns)), np.nan)
        shifts = [s for s in (0, -1, 1) if known[(hours + s) % WEEK].mean() >= known[hours].mean()]
        tried = [values[:, self.columns] - self.profile[(hours + s) % WEEK] for s in shifts]
        return np.nan_to_num(min(tried, key=lambda residuals: np.nansum(residuals**2)))


def hours_of(sample: Sample | None) -> Any:
    """Each sampled row's hour of the week, in UTC. None unless the rows have dates."""
    if sample is None or sample.times is None or sample.times.dtype.kind != "M":
        return None
    return sample.times.astype("datetime64[h]").astype(np.int64) % WEEK


def hourly_sums(values: Array, hours: Any) -> Array:
    """(hour of the week, column): the sums of the values, and last the number of rows."""
    sums = np.zeros((WEEK, values.shape[1] + 1))
    np.add.at(sums, hours, np.column_stack([values, np.ones(len(values))]))
    return sums


def choose_calendar(folds: Sequence[Array], squares: Array) -> Calendar | None:
    """The profile that best predicts each fold of periods from the others, where any helps.

    `folds` holds their `hourly_sums`, and `squares` each column's sum of squares over all rows.
    """
    total, every = sum(folds[1:], folds[0]), np.arange(len(squares))
    errors = np.tile(squares, (3, 1))
    for fold in folds:
        rest = total - fold
        flat = rest[:, :-1].sum(axis=0) / max(rest[:, -1].sum(), 1)
        profiles = [flat, *(Calendar.of(rest, period, every).profile for period in (DAY, WEEK))]
        for error, profile in zip(errors, profiles, strict=True):
            guess = np.where(np.isnan(profile), flat, profile)
            error += np.sum(guess * (guess * fold[:, -1:] - 2 * fold[:, :-1]), axis=0)
    # Periods that merely differ in level must not pass for a calendar, so the pool is a rival too.
    plain = np.minimum(errors[0], squares - total[:, :-1].sum(axis=0) ** 2 / total[:, -1].sum())
    daily, weekly = (errors[1:].clip(0) + 1e-9) / (plain.clip(0) + 1e-9)
    period = WEEK if np.any(weekly < _USEFUL * np.minimum(daily, 1)) else DAY
    columns = np.flatnonzero((weekly if period == WEEK else daily) < _USEFUL)
    return Calendar.of(total, period, columns) if len(columns) else None
