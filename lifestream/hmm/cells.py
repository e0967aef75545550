"""The cells of one channel, and densities that are constant within each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import PchipInterpolator

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.hmm.smoothing import cosines, smoother

Cells = NDArray[np.int16]

N_CELLS = 128
N_FEATURES = 32
PILOT_ROWS = 100_000
MISSING = -1
"""The cell of a NaN."""


@dataclass(frozen=True, eq=False)
class Evidence:
    """What each row of a chunk says about its state."""

    index: Cells
    table: Array
    """(rows, states): P(the row's cell | state), which is one for a missing row."""
    log_volume: Array
    """Taken from the log of `table`, it gives the log-density."""


@dataclass(frozen=True, eq=False)
class CellMap:
    """Intervals of the real line: cell `g` is `edges[g] <= value < edges[g + 1]`."""

    edges: Array = axes("edge")

    @classmethod
    def from_pilot(cls, values: Array) -> CellMap:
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
    def widths(self) -> Array:
        return np.diff(self.edges)

    @property
    def midpoints(self) -> Array:
        return self.edges[:-1] + self.widths / 2

    @property
    def scale(self) -> Array:
        """(channels,): what errors are divided by."""
        return np.ones(1)

    @property
    def features(self) -> Array:
        """(cells, features): smooth functions of the cells, by which streams are compared."""
        return cosines(len(self))[:, :N_FEATURES]

    @property
    def likeness(self) -> Array:
        """(cells, cells): a Gaussian kernel about as wide as the values are spread."""
        return smoother(len(self), 0.25)

    def index(self, values: Array) -> Cells:
        """Return each value's cell: an end cell beyond the edges, and `MISSING` for NaN."""
        cells = np.searchsorted(self.edges[1:-1], values.ravel(), side="right").astype(np.int16)
        cells[np.isnan(values.ravel())] = MISSING
        return cells

    def evidence(self, values: Array, emission: Array) -> Evidence:
        """Return what the rows say, given `emission[g, j]`, which is P(cell g | state j)."""
        index = self.index(values)
        return Evidence(index, rows_of(emission, index), np.log(self.widths)[index])

    def draw(self, index: NDArray[np.intp], rng: np.random.Generator) -> Array:
        """Draw one row from each of these cells."""
        return rng.uniform(self.edges[index], self.edges[index + 1])[:, None]

    def count_outside(self, values: Array) -> int:
        """Count the values beyond the outer edges."""
        return int(np.count_nonzero((values < self.edges[0]) | (values > self.edges[-1])))


def check_scale(low: float, high: float) -> None:
    """Refuse a range whose squares would overflow or vanish."""
    if max(-low, high) > 1e150 or high - low < 1e-150:
        raise DataError(
            f"The series reaches from {low:g} to {high:g}, a scale too extreme to use. "
            "Rescale it, or replace the values that stand for a missing reading."
        )


def rows_of(emission: Array, index: Cells) -> Array:
    """Return `emission[index]`, with ones where the cell is `MISSING`."""
    return np.vstack([emission, np.ones(emission.shape[1])]).take(index, axis=0)


def checked_levels(levels: ArrayLike) -> Array:
    """Return levels of quantiles as a vector, or refuse them."""
    shares = np.atleast_1d(np.asarray(levels, dtype=np.float64))
    if shares.ndim > 1 or not np.all((shares > 0) & (shares < 1)):
        raise DataError(
            f"Quantile levels must lie between 0 and 1, such as 0.05, not {shares.tolist()}."
        )
    return shares


@dataclass(frozen=True, eq=False)
class Predictive:
    """One density for each row, constant within each cell."""

    _cells: CellMap
    probabilities: Array
    """(rows, cells); each row sums to one."""

    @property
    def edges(self) -> Array:
        """(cells + 1,): where the density steps."""
        return self._cells.edges

    @property
    def density(self) -> Array:
        """(rows, cells), per unit of the value."""
        return self.probabilities / self._cells.widths

    @property
    def mean(self) -> Array:
        return self.probabilities @ self._cells.midpoints

    @property
    def mode(self) -> Array:
        return self._cells.midpoints[np.argmax(self.density, axis=1)]

    def quantiles(self, levels: ArrayLike) -> Array:
        """Return (rows, levels): the values below which those shares of each density lie."""
        shares = checked_levels(levels)
        cumulative = np.cumsum(self.probabilities, axis=1)
        rows = np.arange(len(cumulative))
        result = np.empty((len(rows), len(shares)))
        for column, share in enumerate(shares):
            cell = np.count_nonzero(cumulative[:, :-1] < share, axis=1)
            beyond = (cumulative[rows, cell] - share) / self.probabilities[rows, cell]
            result[:, column] = self.edges[cell + 1] - beyond * self._cells.widths[cell]
        return result


@dataclass(frozen=True, eq=False)
class JointPredictive:
    """One density for each row and channel. Each figure is `Predictive`'s, with a channel axis."""

    edges: Array
    """(channels, cells + 1): where each channel's density steps."""
    _margins: Array
    _means: Array
    _beliefs: Array

    @property
    def density(self) -> Array:
        """(rows, channels, cells), per unit of each channel."""
        return np.stack([channel.density for channel in self._channels()], axis=1)

    @property
    def mean(self) -> Array:
        return self._beliefs @ self._means

    @property
    def mode(self) -> Array:
        return np.stack([channel.mode for channel in self._channels()], axis=1)

    def quantiles(self, levels: ArrayLike) -> Array:
        """Return (rows, channels, levels): the values below which those shares lie."""
        return np.stack([channel.quantiles(levels) for channel in self._channels()], axis=1)

    def _channels(self) -> Iterator[Predictive]:
        for edges, margins in zip(self.edges, self._margins, strict=True):
            yield Predictive(CellMap(edges), self._beliefs @ margins.T)


Densities = Predictive | JointPredictive
