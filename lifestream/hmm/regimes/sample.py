"""A bounded, uniform sample of a stream's stretches, which later rows can join."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import axes
from lifestream.hmm.chunks import Chunk, Floats

MOST_ROWS = 250_000
MOST_VALUES = 4_000_000
_STRETCHES = 125


@dataclass(frozen=True, eq=False)
class SeriesSample:
    """The stretches that drew the lowest random numbers, in the stream's order."""

    values: Floats = axes("row", "channel")
    starts: NDArray[np.bool_] = axes("row")
    draws: Floats = axes("row")
    """That of each row's stretch."""
    seen: int = 0
    """The rows that it stands for."""
    cutoff: float = 1.0
    """Every stretch that drew less than this has been kept."""

    @classmethod
    def empty(cls, row_shape: tuple[int, ...]) -> SeriesSample:
        return cls(np.empty((0, *row_shape)), np.empty(0, np.bool_), np.empty(0))

    @property
    def capacity(self) -> int:
        return sample_rows(math.prod(self.values.shape[1:]))

    @property
    def chunk(self) -> Chunk:
        return Chunk(self.values, self.starts)

    def extended(self, chunks: Iterable[Chunk]) -> SeriesSample:
        """Return the sample of the rows so far and then these, reading each once."""
        rng, size = np.random.default_rng(self.seen), max(self.capacity // _STRETCHES, 256)
        parts, rows, seen, cutoff = [self], len(self.values), self.seen, self.cutoff
        sequence: str | None = "" if seen == rows else None
        for chunk in chunks:
            seen += len(chunk)
            for row in range(0, len(chunk), size):
                if (draw := rng.random()) >= cutoff:
                    sequence = None
                    continue
                part = chunk[row : row + size]
                part = part.opened(bool(part.starts[0]) or sequence != chunk.sequence)
                parts.append(
                    SeriesSample(part.values.copy(), part.starts, np.full(len(part), draw))
                )
                rows, sequence = rows + len(part), chunk.sequence
            if rows > 1.5 * self.capacity:
                parts = [_thinned(parts, seen, cutoff)]
                rows, cutoff, sequence = len(parts[0].values), parts[0].cutoff, None
        return _thinned(parts, seen, cutoff)

    def spread(self, rows: int) -> Floats:
        """Return the values of about this many rows, in whole stretches."""
        if len(self.values) <= rows:
            return self.values
        return self.values[self.draws <= np.partition(self.draws, rows)[rows]]


def sample_rows(channels: int) -> int:
    """Return how many rows of this width a sample holds."""
    return min(MOST_ROWS, max(MOST_VALUES // channels, 2000))


def _thinned(parts: list[SeriesSample], seen: int, cutoff: float) -> SeriesSample:
    draws, capacity = np.concatenate([part.draws for part in parts]), parts[0].capacity
    if len(draws) > capacity:
        cutoff = float(np.partition(draws, capacity)[capacity])
    kept = draws < cutoff
    starts = np.concatenate([part.starts for part in parts])
    starts[1:] |= ~kept[:-1]
    values = np.concatenate([part.values[part.draws < cutoff] for part in parts])
    return SeriesSample(values, starts[kept], draws[kept], seen, cutoff)
