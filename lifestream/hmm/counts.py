"""The one-pass statistic: how often cells occur, and how they follow one another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.hmm import kernels
from lifestream.hmm.cells import MISSING, PILOT_ROWS, Alphabet, CellMap, Cells
from lifestream.hmm.kernels import Integers
from lifestream.hmm.quantiser import Quantiser
from lifestream.hmm.stream import Chunk, Flags, sample_rows
from lifestream_storage.levels import Levels

Partition = CellMap | Alphabet | Quantiser
"""A frozen map from rows to cells."""

LAGS = np.array([[1, 0, 0, 0], [4, 5, 6, 7], [16, 20, 24, 28], [64, 80, 96, 112]])
"""The distances in rows that are counted together, for each scale of time. Zeros are padding."""
_FOLD_RUN = 250


def pilot_rows(channels: int) -> int:
    """Return how many rows of this width place the cells for good."""
    return min(PILOT_ROWS, sample_rows(channels))


def place_cells(pilot: Array, levels: Levels) -> Partition:
    """Place cells on rows that are mostly in time order. `levels` names the channels' symbols."""
    alphabets = [
        Alphabet.of(values, levels[channel]) if channel in levels else None
        for channel, values in enumerate(pilot.T)
    ]
    if len(alphabets) > 1:
        return Quantiser.from_pilot(pilot, alphabets)
    if (alphabet := alphabets[0]) and len(alphabet) <= 2:
        raise DataError("Hidden states need two symbols that each occur more than once.")
    return alphabet or CellMap.from_pilot(pilot)


@dataclass(frozen=True, eq=False)
class Counts:
    """Counts within the unbroken runs of a stream. Those on the same cells merge with `+`."""

    stored_as: ClassVar = "hmm counts"

    cells: Partition
    singles: Integers = axes("cell")
    pairs: Integers = axes("scale", "cell", "earlier_cell")
    """Of two cells that lie `LAGS[scale]` rows apart."""
    position: Integers = axes("triple")
    count: Integers = axes("triple")
    """The flat positions in `folds` that are not zero, and their counts. One channel has them."""

    @classmethod
    def of(
        cls, cells: Partition, chunks: Iterable[Chunk], rows: int, before: Chunk | None = None
    ) -> Counts:
        """Count a stream of about `rows` rows, which goes on from the rows `before`."""
        size, run, seen = len(cells), int(np.clip(rows // 4, 1, _FOLD_RUN)), 0
        singles, pairs = np.zeros(size, np.int64), np.zeros((len(LAGS), size, size), np.int64)
        folds = np.zeros(2 * size**3 if isinstance(cells, CellMap) else 0, np.int64)
        history: dict[str, tuple[Cells, Flags]] = {}
        if before:
            history[before.sequence] = cells.index(before.values), before.starts
        for chunk in chunks:
            index, starts = cells.index(chunk.values), chunk.starts
            singles += np.bincount(index[index != MISSING], minlength=size)
            if earlier := history.get(chunk.sequence):
                index, starts = np.append(earlier[0], index), np.append(earlier[1], starts)
            history[chunk.sequence] = index[-LAGS.max() :].copy(), starts[-LAGS.max() :].copy()
            first = len(index) - len(chunk)
            kernels.count_pairs(index, starts, first, LAGS, pairs)
            if len(folds):
                keys = _triples(index[max(first - 2, 0) :], starts[max(first - 2, 0) :], size)
                np.add.at(folds, np.arange(seen, seen + len(keys)) // run % 2 * size**3 + keys, 1)
                seen += len(keys)
        return cls(cells, singles, pairs, *_sparse(folds))

    def __add__(self, other: Counts) -> Counts:
        if self.cells != other.cells:
            raise DataError(
                "These statistics were counted with different cells, so they cannot be merged. "
                "Count both with one map."
            )
        both = self.with_triples(other)
        return replace(both, singles=self.singles + other.singles, pairs=self.pairs + other.pairs)

    def with_triples(self, other: Counts) -> Counts:
        """Add the other's triples, and nothing else."""
        if not len(other.count):
            return self
        folds = self.folds.ravel()
        folds[other.position] += other.count
        return Counts(self.cells, self.singles, self.pairs, *_sparse(folds))

    @property
    def folds(self) -> Integers:
        """(2, cell at t + 2, t + 1, t): alternate stretches, whose difference is noise."""
        folds = np.zeros((2, *[len(self.cells)] * 3), np.int64)
        folds.reshape(-1)[self.position] = self.count
        return folds


def _sparse(counts: Integers) -> tuple[Integers, Integers]:
    position = np.flatnonzero(counts != 0)
    return position, counts[position]


def _triples(index: Cells, starts: Flags, size: int) -> Integers:
    """Return the flat position of each three cells that span no missing value and no start."""
    cell, known = index.astype(np.int64), index != MISSING
    linked = known[1:] & known[:-1] & ~starts[1:]
    return ((cell[2:] * size + cell[1:-1]) * size + cell[:-2])[linked[1:] & linked[:-1]]
