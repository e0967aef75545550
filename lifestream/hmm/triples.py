"""The one-pass statistic: how often each three cells follow one another."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream.core.errors import DataError
from lifestream.hmm.cells import MISSING, CellMap
from lifestream.hmm.chunks import Chunk, with_history

Counts = NDArray[np.int64]

FOLD_RUN = 250


@dataclass(frozen=True, eq=False)
class Triples:
    """Counts of `(x[t + 2], x[t + 1], x[t])` by cell. Statistics merge with `+`."""

    cells: CellMap
    folds: Counts
    """(2, cells, cells, cells): alternate stretches of the stream, whose difference is noise."""

    @classmethod
    def count(cls, cells: CellMap, chunks: Iterable[Chunk], rows: int) -> Triples:
        """Count the triples of a stream, leaving out those that span a NaN or a start.

        Parameters
        ----------
        cells
            The map.
        chunks
            The stream.
        rows
            Roughly how many rows it has, so that a short stream still fills both folds.
        """
        size = len(cells)
        folds = np.zeros((2, size, size, size), dtype=np.int64)
        run = int(np.clip(rows // 4, 1, FOLD_RUN))
        seen = 0
        for chunk in with_history(chunks, 2):
            index = cells.index(chunk.values).astype(np.intp)
            known = index != MISSING
            linked = known[1:] & known[:-1] & ~chunk.starts[1:]
            keys = ((index[2:] * size + index[1:-1]) * size + index[:-2])[linked[1:] & linked[:-1]]
            fold = np.arange(seen, seen + len(keys)) // run % 2
            np.add.at(folds.reshape(-1), fold * size**3 + keys, 1)
            seen += len(keys)
        return cls(cells, folds)

    @classmethod
    def from_sparse(cls, cells: CellMap, keys: Counts, counts: Counts) -> Triples:
        """Undo `sparse`."""
        folds = np.zeros((2, *[len(cells)] * 3), dtype=np.int64)
        folds.reshape(-1)[keys] = counts
        return cls(cells, folds)

    def sparse(self) -> tuple[Counts, Counts]:
        """Return the flat positions in `folds` that are not zero, and their counts."""
        keys = np.flatnonzero(self.folds != 0)
        return keys, self.folds.reshape(-1)[keys]

    def __reduce__(self) -> tuple[Any, ...]:
        # Most of the 32 MiB are zeros, which need not travel between processes.
        return Triples.from_sparse, (self.cells, *self.sparse())

    def __add__(self, other: Triples) -> Triples:
        if self.cells != other.cells:
            raise DataError(
                "These statistics were counted with different cells, so they cannot be merged. "
                "Count both with one map."
            )
        return Triples(self.cells, self.folds + other.folds)

    @property
    def counts(self) -> Counts:
        """(cells, cells, cells): both folds together."""
        return self.folds[0] + self.folds[1]

    @property
    def total(self) -> int:
        return int(self.folds.sum())


def ends(chunk: Chunk) -> Chunk:
    """Cut a chunk down to the rows that form triples with its neighbours.

    The triples of a stream are those inside each chunk, plus those of the stream of their ends.
    So chunks can be counted apart, in any order, and joined up once their order is known.
    """
    if len(chunk) <= 2:
        return Chunk(chunk.values.copy(), chunk.starts.copy(), chunk.sequence)
    both = chunk[:2].followed_by(chunk[-2:])
    both.starts[2] = True
    return both
