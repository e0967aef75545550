"""The cells of one channel, and densities that are constant within each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.interpolate import PchipInterpolator

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.hmm.smoothing import cosines
from lifestream_storage.levels import level_codes

Cells = NDArray[np.int16]

N_CELLS = 128
N_FEATURES = 32
PILOT_ROWS = 100_000
MISSING = -1
"""The cell of a NaN."""
OTHER = "(other)"
"""Stands for the symbols that are rare or new."""


@dataclass(frozen=True, eq=False)
class Placement:
    """Rows as a fit sees them."""

    index: Cells
    points: Array
    """(directions, rows): standardised coordinates, which are drawn where the row has gaps."""
    log_height: Array
    """A row's density among the points is `P(its cell | state)` times the exponential of this."""
    trust: Array
    """From zero to one: how far the row, and not a draw, settles its point."""


@dataclass(frozen=True, eq=False)
class CellMap:
    """Intervals of the real line: cell `g` is `edges[g] <= value < edges[g + 1]`."""

    edges: Array = axes("edge")
    finest: ClassVar = 1e-12
    """The least variance of a smooth density of the points."""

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
    def extent(self) -> tuple[float, float]:
        """The middle edge, and the width of the central half of the cells."""
        quarter = len(self) // 4
        return self.edges[2 * quarter], self.edges[-1 - quarter] - self.edges[quarter]

    @property
    def alphabets(self) -> tuple[Alphabet | None, ...]:
        """For each channel, its symbols if it holds any."""
        return (None,)

    @property
    def midpoints(self) -> Array:
        return self.edges[:-1] + self.widths / 2

    @property
    def units(self) -> Array:
        """(channels,): what errors are divided by."""
        return np.ones(1)

    @property
    def features(self) -> Array:
        """(cells, features): smooth functions of the cells, by which streams are compared."""
        return cosines(len(self))[:, :N_FEATURES]

    def index(self, values: Array) -> Cells:
        """Return each value's cell: an end cell beyond the edges, and `MISSING` for NaN."""
        cells = np.searchsorted(self.edges[1:-1], values.ravel(), side="right").astype(np.int16)
        cells[np.isnan(values.ravel())] = MISSING
        return cells

    def place(self, values: Array) -> Placement:
        """Return the rows' cells, each with a random point in it, so that ties do no harm."""
        index, (low, span) = self.index(values), self.extent
        known, cell = index != MISSING, np.maximum(index, 0)
        points = (self.draw(cell, np.random.default_rng(0)).T - low) / span
        log_height = np.log(np.sqrt(2 * np.pi) * span / self.widths)[cell] * known
        return Placement(index, points, log_height, known.astype(np.float64))

    def draw(self, index: NDArray[Any], rng: np.random.Generator) -> Array:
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


@dataclass(frozen=True, eq=False)
class Alphabet(CellMap):
    """A cell of unit width for each symbol, commonest first. Rows hold their `level_codes`."""

    symbols: tuple[str, ...] = ()
    """The last is `OTHER`."""

    @classmethod
    def of(cls, values: Array, names: Iterable[str]) -> Alphabet:
        """Give cells to the commonest of the `names` that occur more than once among the values."""
        codes, counts = np.unique(values[~np.isnan(values)], return_counts=True)
        names = sorted(set(names) - {OTHER})
        named = dict(zip(level_codes(names).tolist(), names, strict=True))
        ranked = sorted(
            (-n, named[c]) for c, n in zip(codes, counts, strict=True) if n > 1 and c in named
        )
        symbols = (*(name for _, name in ranked[: N_CELLS - 1]), OTHER)
        return cls(np.arange(len(symbols) + 1, dtype=np.float64) - 0.5, symbols)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Alphabet) and self.symbols == other.symbols

    @cached_property
    def codes(self) -> Array:
        return level_codes(self.symbols).astype(np.float64)

    @property
    def alphabets(self) -> tuple[Alphabet | None, ...]:
        return (self,)

    @property
    def units(self) -> Array:
        return np.full(1, np.nan)

    @property
    def features(self) -> Array:
        return np.eye(len(self))[:, :N_FEATURES]

    def index(self, values: Array) -> Cells:
        """Return each symbol's cell: the last if it has none, and `MISSING` for NaN."""
        codes, order = values.ravel(), np.argsort(self.codes)
        nearest = order[np.searchsorted(self.codes[order][:-1], codes)]
        cells = np.where(self.codes[nearest] == codes, nearest, len(self) - 1)
        return np.where(np.isnan(codes), MISSING, cells).astype(np.int16)

    def place(self, values: Array) -> Placement:
        none = np.zeros(len(values))
        return Placement(self.index(values), np.empty((0, len(values))), none, none)

    def draw(self, index: NDArray[Any], rng: np.random.Generator) -> Array:
        return self.codes[index, None]

    def count_outside(self, values: Array) -> int:
        """No symbol lies outside, as `OTHER` has its own probability."""
        return 0

    def share_of_new(self, values: Array) -> float:
        """Return the share of the values that recur and lack a cell, if there is room for more."""
        _, counts = np.unique(values[self.index(values) == len(self) - 1], return_counts=True)
        return float(counts[counts > 1].sum() / len(values)) if len(self) < N_CELLS else 0.0

    def spelled(self, index: NDArray[Any]) -> NDArray[np.object_]:
        """Return the symbols of these cells, and None for `MISSING`."""
        return np.array([*self.symbols, None], dtype=object)[index]


def spelled(values: Array, alphabets: Sequence[Alphabet | None]) -> NDArray[Any]:
    """Return rows, (rows, channels), as objects with their symbols as text, if there are any."""
    rows = values.astype(object) if any(alphabets) else values
    for channel, alphabet in enumerate(alphabets):
        if alphabet:
            rows[:, channel] = alphabet.spelled(alphabet.index(values[:, channel]))
    return rows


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
    """One density for each row, constant within each cell.

    Symbols have a cell each. Their `mode` is text, and their `mean` and `quantiles` are NaN.
    """

    _cells: CellMap
    probabilities: Array
    """(rows, cells); each row sums to one."""

    @property
    def edges(self) -> Array:
        """(cells + 1,): where the density steps."""
        return self._cells.edges

    @property
    def symbols(self) -> tuple[str, ...]:
        """What each cell stands for, if the channel holds symbols."""
        return self._cells.symbols if isinstance(self._cells, Alphabet) else ()

    @property
    def density(self) -> Array:
        """(rows, cells), per unit of the value."""
        return self.probabilities / self._cells.widths

    @property
    def mean(self) -> Array:
        return self.probabilities @ self._cells.midpoints * self._cells.units

    @property
    def mode(self) -> NDArray[Any]:
        cells, index = self._cells, np.argmax(self.density, axis=1)
        return cells.spelled(index) if isinstance(cells, Alphabet) else cells.midpoints[index]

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
        return result * self._cells.units


@dataclass(frozen=True, eq=False)
class JointPredictive:
    """One density for each row and channel. Each figure is `Predictive`'s, with a channel axis."""

    edges: Array
    """(channels, cells + 1): where each channel's density steps."""
    _margins: Array
    _means: Array
    _beliefs: Array
    _alphabets: tuple[Alphabet | None, ...]

    @property
    def symbols(self) -> tuple[tuple[str, ...], ...]:
        """For each channel, what its first cells stand for, if it holds symbols."""
        return tuple(alphabet.symbols if alphabet else () for alphabet in self._alphabets)

    @property
    def density(self) -> Array:
        """(rows, channels, cells), per unit of each channel."""
        return np.einsum("rs,kcs->rkc", self._beliefs, self._margins) / np.diff(self.edges)

    @property
    def mean(self) -> Array:
        return self._beliefs @ self._means

    @property
    def mode(self) -> NDArray[Any]:
        return np.stack([channel.mode for channel in self._channels()], axis=1)

    def quantiles(self, levels: ArrayLike) -> Array:
        """Return (rows, channels, levels): the values below which those shares lie."""
        return np.stack([channel.quantiles(levels) for channel in self._channels()], axis=1)

    def _channels(self) -> Iterator[Predictive]:
        for edges, margins, alphabet in zip(
            self.edges, self._margins, self._alphabets, strict=True
        ):
            cells = alphabet or CellMap(edges)
            yield Predictive(cells, self._beliefs @ margins[: len(cells)].T)


Densities = Predictive | JointPredictive
