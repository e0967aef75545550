"""The one-pass statistic of lasting regimes: how often two cells occur a given way apart."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from lifestream.core.errors import DataError
from lifestream.hmm.cells import MISSING, Cells, Partition
from lifestream.hmm.chunks import Chunk
from lifestream.hmm.triples import Counts

LAGS = ((1,), (4, 5, 6, 7), (16, 20, 24, 28), (64, 80, 96, 112))
"""The distances in rows that are counted together, for each scale of time."""

Map = TypeVar("Map", bound=Partition)


@dataclass(frozen=True, eq=False)
class CellSeries:
    """Rows as their cells."""

    index: Cells
    starts: NDArray[np.bool_]

    @classmethod
    def of(cls, cells: Partition, chunk: Chunk) -> CellSeries:
        return cls(cells.index(chunk.values), chunk.starts)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | NDArray[np.bool_]) -> CellSeries:
        return CellSeries(self.index[rows], self.starts[rows])

    def followed_by(self, other: CellSeries) -> CellSeries:
        return CellSeries(np.append(self.index, other.index), np.append(self.starts, other.starts))


@dataclass(frozen=True, eq=False)
class Pairs(Generic[Map]):
    """Counts of cells, and of pairs of them within one unbroken run. They merge with `+`."""

    cells: Map
    singles: Counts
    counts: Counts
    """(scales, later cell, earlier cell)."""

    @classmethod
    def count(cls, cells: Map, chunks: Iterable[Chunk]) -> Pairs[Map]:
        """Count a stream."""
        return cls._count(
            cells, ((chunk.sequence, CellSeries.of(cells, chunk)) for chunk in chunks)
        )

    @classmethod
    def of(cls, cells: Map, coded: CellSeries) -> Pairs[Map]:
        """Count rows whose cells are known."""
        return cls._count(cells, iter([("", coded)]))

    @classmethod
    def _count(cls, cells: Map, parts: Iterator[tuple[str, CellSeries]]) -> Pairs[Map]:
        size, longest = len(cells), LAGS[-1][-1]
        singles, counts = np.zeros(size, np.int64), np.zeros((len(LAGS), size**2), np.int64)
        nothing = CellSeries(np.full(longest, MISSING, np.int16), np.zeros(longest, np.bool_))
        history: dict[str, CellSeries] = {}
        for sequence, part in parts:
            joined = history.get(sequence, nothing).followed_by(part)
            history[sequence] = nothing[:0].followed_by(joined[-longest:])
            index, runs = joined.index.astype(np.intp), np.cumsum(joined.starts)
            later, known = index[longest:], index != MISSING
            singles += np.bincount(later[known[longest:]], minlength=size)
            for scale, lags in enumerate(LAGS):
                for lag in lags:
                    back = slice(longest - lag, -lag)
                    linked = known[longest:] & known[back] & (runs[longest:] == runs[back])
                    np.add.at(counts[scale], (later * size + index[back])[linked], 1)
        return cls(cells, singles, counts.reshape(-1, size, size))

    def __add__(self, other: Pairs[Map]) -> Pairs[Map]:
        if self.cells != other.cells:
            raise DataError(
                "These statistics were counted with different cells, so they cannot be merged. "
                "Count both with one map."
            )
        return Pairs(self.cells, self.singles + other.singles, self.counts + other.counts)

    @property
    def total(self) -> int:
        return int(self.singles.sum())
