"""A stream as a series of chunks, which is how every pass stays within bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Reversible
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

CHUNK_ROWS = 16_384
"""A chunk's predictive densities then take 16 MiB."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one sequence. They continue the stream's last chunk of that sequence."""

    values: Floats
    """(rows,) for one channel, and otherwise (rows, channels). NaN marks an unknown value."""
    starts: NDArray[np.bool_]
    """True where a row does not follow on from the one before it."""
    sequence: str = ""

    @classmethod
    def unbroken(cls, values: Floats, sequence: str = "") -> Chunk:
        """Return a chunk in which every row follows on from the one before it."""
        return cls(values, np.zeros(len(values), dtype=np.bool_), sequence)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> Chunk:
        return Chunk(self.values[rows], self.starts[rows], self.sequence)

    def followed_by(self, other: Chunk) -> Chunk:
        """Return these rows and then the other's, as one chunk."""
        return Chunk(
            np.concatenate([self.values, other.values]),
            np.concatenate([self.starts, other.starts]),
            self.sequence,
        )

    def opened(self, afresh: bool) -> Chunk:
        """Return the same rows, saying whether the first starts afresh."""
        return Chunk(self.values, np.append(afresh, self.starts[1:]), self.sequence)

    def split(self) -> list[Chunk]:
        """Return views of at most `CHUNK_ROWS` rows."""
        return [self[row : row + CHUNK_ROWS] for row in range(0, len(self), CHUNK_ROWS)]


def columns(values: Floats) -> Floats:
    """Return the values as (rows, channels), even if there is one channel."""
    return values if values.ndim == 2 else values[:, None]


def with_history(chunks: Iterable[Chunk], rows: int) -> Iterator[Chunk]:
    """Yield each chunk behind the `rows` rows that precede it, which are NaN where none do."""
    history: dict[str, Chunk] = {}
    for chunk in chunks:
        before = history.get(chunk.sequence)
        if before is None:
            before = Chunk.unbroken(np.full(rows, np.nan), chunk.sequence)
        joined = before.followed_by(chunk)
        # A view would keep the whole chunk alive, once for every sequence.
        history[chunk.sequence] = Chunk(
            joined.values[-rows:].copy(), joined.starts[-rows:].copy(), chunk.sequence
        )
        yield joined


def last_rows(chunks: Reversible[Chunk], rows: int) -> list[Chunk]:
    """Return the end of a stream, reading no more of it than holds `rows` rows."""
    kept = []
    for chunk in reversed(chunks) if rows > 0 else ():
        kept.append(chunk[-rows:])
        rows -= len(chunk)
        if rows <= 0:
            break
    return kept[::-1]
