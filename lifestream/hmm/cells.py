"""The frozen map from values to cells."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import PchipInterpolator

from lifestream.core.arrays import axes
from lifestream.core.errors import DataError
from lifestream.hmm.chunks import Floats
from lifestream.hmm.smoothing import cosines, smoother

Cells = NDArray[np.int16]

N_CELLS = 128
N_FEATURES = 32
PILOT_ROWS = 100_000
MISSING = -1
"""The cell of a NaN."""


class Partition(Protocol):
    """A frozen map from rows to cells."""

    def __len__(self) -> int: ...

    @property
    def features(self) -> Floats:
        """(cells, features): smooth functions of the cells, by which streams are compared."""

    @property
    def likeness(self) -> Floats:
        """(cells, cells): a Gaussian kernel about as wide as the values are spread."""

    def index(self, values: Floats) -> Cells:
        """Return each row's cell, or `MISSING`."""

    def count_outside(self, values: Floats) -> int:
        """Count the rows beyond the learned range."""


@dataclass(frozen=True, eq=False)
class CellMap:
    """Intervals of the real line: cell `g` is `edges[g] <= value < edges[g + 1]`."""

    edges: Floats = axes("edge")

    @classmethod
    def from_pilot(cls, values: Floats) -> CellMap:
        """Place `N_CELLS` cells halfway between equal widths and equal shares of the values.

        Equal widths waste nearly every cell on a heavy tail. Equal shares blur rare regimes.

        Raises
        ------
        DataError
            If the values are all missing or all the same.
        """
        pilot = np.sort(values[~np.isnan(values)])
        if not len(pilot):
            raise DataError("The series has no values to learn from: it is empty, or all NaN.")
        low, high = float(pilot[0]), float(pilot[-1])
        if low == high:
            raise DataError(
                f"The series is constant: all {len(pilot):,} values looked at are {low:g}. "
                "Hidden states need a column that varies."
            )
        check_scale(low, high)
        quantiles = np.quantile(pilot, np.arange(1, 16) / 16)
        # Each side's margin follows its own tail: smoothing spills into it, and a long upper tail
        # must not put mass far below a hard lower bound.
        median = quantiles[7]
        knots = np.unique([low - 0.04 * (median - low), *quantiles, high + 0.04 * (high - median)])
        midrank = (np.searchsorted(pilot, knots) + np.searchsorted(pilot, knots, "right")) / 2
        linear = (knots - knots[0]) / (knots[-1] - knots[0])
        position, distinct = np.unique((midrank / len(pilot) + linear) / 2, return_index=True)
        grid = np.linspace(position[0], position[-1], N_CELLS + 1)
        edges = PchipInterpolator(position, knots[distinct])(grid)
        edges[[0, -1]] = knots[[0, -1]]
        # Knots a rounding error apart would leave cells without width.
        for g in range(N_CELLS):
            edges[g + 1] = max(edges[g + 1], np.nextafter(edges[g], np.inf))
        return cls(edges)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CellMap) and np.array_equal(self.edges, other.edges)

    @property
    def widths(self) -> Floats:
        return np.diff(self.edges)

    @property
    def midpoints(self) -> Floats:
        return self.edges[:-1] + self.widths / 2

    @property
    def features(self) -> Floats:
        return cosines(len(self))[:, :N_FEATURES]

    @property
    def likeness(self) -> Floats:
        return smoother(len(self), 0.25)

    def index(self, values: Floats) -> Cells:
        """Return each value's cell: an end cell beyond the edges, and `MISSING` for NaN."""
        cells = np.searchsorted(self.edges[1:-1], values, side="right").astype(np.int16)
        cells[np.isnan(values)] = MISSING
        return cells

    def count_outside(self, values: Floats) -> int:
        """Count the values beyond the outer edges."""
        return int(np.count_nonzero((values < self.edges[0]) | (values > self.edges[-1])))


def check_scale(low: float, high: float) -> None:
    """Refuse a range whose squares would overflow or vanish."""
    if max(-low, high) > 1e150 or high - low < 1e-150:
        raise DataError(
            f"The series reaches from {low:g} to {high:g}, a scale too extreme to use. "
            "Rescale it, or replace the values that stand for a missing reading."
        )


def pilot_sample(values: Floats, rows: int) -> Floats:
    """Return up to `rows` of the values, at random since a stride could match a period."""
    if len(values) <= rows:
        return values
    return np.random.default_rng(0).choice(values, rows, replace=False)
