"""Predictive densities, and the figures read off them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from lifestream.core.errors import DataError
from lifestream.hmm.cells import CellMap
from lifestream.hmm.chunks import Floats


def checked_levels(levels: ArrayLike) -> Floats:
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
    probabilities: Floats
    """(rows, cells); each row sums to one."""

    @property
    def edges(self) -> Floats:
        """(cells + 1,): where the density steps."""
        return self._cells.edges

    @property
    def density(self) -> Floats:
        """(rows, cells), per unit of the value."""
        return self.probabilities / self._cells.widths

    @property
    def mean(self) -> Floats:
        return self.probabilities @ self._cells.midpoints

    @property
    def mode(self) -> Floats:
        return self._cells.midpoints[np.argmax(self.density, axis=1)]

    def quantiles(self, levels: ArrayLike) -> Floats:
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

    edges: Floats
    """(channels, cells + 1): where each channel's density steps."""
    _margins: Floats
    _means: Floats
    _beliefs: Floats

    @property
    def density(self) -> Floats:
        """(rows, channels, cells), per unit of each channel."""
        return np.stack([channel.density for channel in self._channels()], axis=1)

    @property
    def mean(self) -> Floats:
        return self._beliefs @ self._means

    @property
    def mode(self) -> Floats:
        return np.stack([channel.mode for channel in self._channels()], axis=1)

    def quantiles(self, levels: ArrayLike) -> Floats:
        """Return (rows, channels, levels): the values below which those shares lie."""
        return np.stack([channel.quantiles(levels) for channel in self._channels()], axis=1)

    def _channels(self) -> Iterator[Predictive]:
        for edges, margins in zip(self.edges, self._margins, strict=True):
            yield Predictive(CellMap(edges), self._beliefs @ margins.T)


Densities = Predictive | JointPredictive
