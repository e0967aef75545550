"""A series as a stream of chunks, which is how every pass stays within bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Reversible, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.core.wording import listed
from lifestream_storage.levels import level_codes

Flags = NDArray[np.bool_]

CHUNK_ROWS = 16_384
"""A chunk's predictive densities then take 16 MiB."""
SAMPLE_ROWS = 250_000
_SAMPLE_VALUES = 4_000_000
_STRETCHES = 125
_SLAB_VALUES = 1 << 20
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean")


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one sequence. They continue the stream's last chunk of that sequence."""

    values: Array
    """(rows, channels). NaN marks an unknown value."""
    starts: Flags
    """True where a row does not follow on from the one before it."""
    sequence: str = ""

    @classmethod
    def unbroken(cls, values: Array, sequence: str = "") -> Chunk:
        """Return a chunk in which every row follows on from the one before it."""
        return cls(values, np.zeros(len(values), dtype=np.bool_), sequence)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> Chunk:
        return Chunk(self.values[rows], self.starts[rows], self.sequence)

    @property
    def known(self) -> Flags:
        """True where a row has any value."""
        return ~np.isnan(self.values) @ np.ones(self.values.shape[1], np.float32) > 0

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


def last_rows(chunks: Reversible[Chunk], rows: int) -> list[Chunk]:
    """Return the end of a stream, reading no more of it than holds `rows` rows."""
    kept = []
    for chunk in reversed(chunks) if rows > 0 else ():
        kept.append(chunk[-rows:])
        rows -= len(chunk)
        if rows <= 0:
            break
    return kept[::-1]


class Series:
    """Rows, read a slab at a time from anything that has a shape and can be sliced.

    Parameters
    ----------
    values
        Of shape (rows,) or (rows, channels). NaN is a missing value. A channel of text or of
        categories holds symbols, which are read as their `level_codes`.
    lengths
        The rows of each of several sequences that lie end to end.
    order
        Column names. A frame that has names is read in this order.
    symbolic
        Whether a channel must hold symbols, where that is settled.
    """

    def __init__(
        self,
        values: Any,
        lengths: ArrayLike | None = None,
        order: Sequence[str] = (),
        symbolic: Mapping[int, bool] | None = None,
    ) -> None:
        if not hasattr(values, "shape"):
            values = _as_array(values)
        shape = tuple(values.shape)
        if len(shape) not in (1, 2) or shape[1:] == (0,):
            raise DataError(
                f"The series must be of shape (rows,) or (rows, channels), not {shape}."
            )
        self.channels = int(shape[1]) if len(shape) == 2 else 1
        self.names = _names(values) if self.channels > 1 else ()
        self._order: slice | list[int] = slice(None)
        if self.names and order:
            if sorted(self.names) != sorted(order):
                raise DataError(
                    f"The model has the channels {listed(order)}, not {listed(self.names)}."
                )
            self._order = [self.names.index(name) for name in order]
        self._slab_rows = max(_SLAB_VALUES // self.channels, 1)
        if np.isnan(shape[0]):
            raise DataError("The series has chunks of unknown size. Call compute_chunk_sizes().")
        self._values = getattr(values, "iloc", values)
        self.rows, self._symbolic = int(shape[0]), dict(symbolic or {})
        self.levels: dict[int, set[str]] = {}
        """The symbols that have been read so far, by channel."""
        self._starts = np.empty(0, dtype=np.int64)
        if lengths is not None:
            sizes = np.asarray(lengths)
            if sizes.ndim != 1 or sizes.dtype.kind not in "iu" or np.any(sizes < 1):
                raise DataError("`lengths` must list each sequence's rows, as positive integers.")
            if sizes.sum() != self.rows:
                raise DataError(
                    f"`lengths` adds up to {sizes.sum():,}, but the series has {self.rows:,} rows."
                )
            self._starts = (np.cumsum(sizes) - sizes).astype(np.int64)

    def __iter__(self) -> Iterator[Chunk]:
        for row in range(0, self.rows, self._slab_rows):
            yield from self._slab(row).split()

    def __reversed__(self) -> Iterator[Chunk]:
        for row in reversed(range(0, self.rows, self._slab_rows)):
            yield from reversed(self._slab(row).split())

    def _slab(self, row: int) -> Chunk:
        values = self._coded(self._values[row : row + self._slab_rows])
        if np.isinf(values).any():
            infinite = np.nonzero(np.isinf(values))[0]
            raise DataError(
                f"The series is infinite in row {row + infinite[0]:,}. "
                "Write NaN for a missing value."
            )
        chunk = Chunk.unbroken(values)
        first, last = np.searchsorted(self._starts, [row, row + len(values)])
        chunk.starts[self._starts[first:last] - row] = True
        return chunk

    def _coded(self, slab: Any) -> Array:
        if hasattr(slab, "to_pandas") and not hasattr(slab, "dims"):  # Arrow or Polars
            slab = slab.to_pandas()
        if (
            not hasattr(slab, "iloc")
            and (slab := np.asanyarray(slab)).dtype.kind in "biuf"
            and not any(self._symbolic.values())
        ):
            numbers = np.ma.filled(slab.astype(np.float64, copy=False), np.nan)
            return numbers.reshape(-1, self.channels)[:, self._order]
        import pandas as pd

        frame = pd.DataFrame(slab).iloc[:, self._order].infer_objects()
        values = np.empty(frame.shape)
        for channel, (_, column) in enumerate(frame.items()):
            kind = pd.api.types.infer_dtype(column)
            is_text = kind in ("string", "categorical")
            if column.isna().all():
                values[:, channel] = np.nan
            elif self._symbolic.setdefault(channel, is_text):
                places, symbols = pd.factorize(column)
                names = [str(symbol) for symbol in symbols]
                values[:, channel] = np.append(level_codes(names), np.nan)[places]
                self.levels.setdefault(channel, set()).update(names)
            elif kind in _NUMBERS:
                values[:, channel] = column.to_numpy(np.float64, na_value=np.nan)
            else:
                raise DataError(
                    "Each channel must hold real numbers throughout, or else text or categories, "
                    f"but channel {channel} holds {kind} values here."
                )
        return values


def _names(frame: Any) -> tuple[str, ...]:
    names = tuple(getattr(frame, "column_names", getattr(frame, "columns", ())))
    return names if all(isinstance(n, str) for n in names) and len({*names}) == len(names) else ()


def _as_array(values: Any) -> NDArray[Any]:
    array = np.array(values, dtype=object)
    # NumPy would turn the numbers and the NaN beside a text into text.
    return (
        array
        if any(not isinstance(one, float | int) for one in array.flat)
        else array.astype(float)
    )


@dataclass(frozen=True, eq=False)
class Sample:
    """A bounded, uniform sample of a stream's stretches, in order, which later rows can join.

    Each stretch draws a random number, and those with the lowest are kept.
    """

    values: Array = axes("row", "channel")
    starts: Flags = axes("row")
    draws: Array = axes("row")
    """That of each row's stretch."""
    seen: int = 0
    """The rows that it stands for."""
    cutoff: float = 1.0
    """Every stretch that drew less than this has been kept."""

    @classmethod
    def empty(cls, channels: int) -> Sample:
        return cls(np.empty((0, channels)), np.empty(0, np.bool_), np.empty(0))

    @property
    def capacity(self) -> int:
        return sample_rows(self.values.shape[1])

    @property
    def chunk(self) -> Chunk:
        return Chunk(self.values, self.starts)

    def extended(self, chunks: Iterable[Chunk], share: float = 1.0) -> Sample:
        """Return the sample of the rows so far and then these, reading each once.

        The chunks may themselves be a random `share` of the new rows.
        """
        rng, size = np.random.default_rng(self.seen), max(self.capacity // _STRETCHES, 256)
        parts, rows, seen, cutoff = [self], len(self.values), self.seen, min(self.cutoff, share)
        sequence: str | None = "" if seen == rows else None
        for chunk in chunks:
            seen += len(chunk)
            for row in range(0, len(chunk), size):
                if (draw := share * rng.random()) >= cutoff:
                    sequence = None
                    continue
                part = chunk[row : row + size]
                part = part.opened(bool(part.starts[0]) or sequence != chunk.sequence)
                parts.append(Sample(part.values.copy(), part.starts, np.full(len(part), draw)))
                rows, sequence = rows + len(part), chunk.sequence
            if rows > 1.5 * self.capacity:
                parts = [_thinned(parts, seen, cutoff)]
                rows, cutoff, sequence = len(parts[0].values), parts[0].cutoff, None
        return _thinned(parts, seen, cutoff)

    def spread(self, rows: int) -> Array:
        """Return the values of about this many rows, in whole stretches."""
        if len(self.values) <= rows:
            return self.values
        return self.values[self.draws <= np.partition(self.draws, rows)[rows]]


def sample_rows(channels: int) -> int:
    """Return how many rows of this width a sample holds."""
    return min(SAMPLE_ROWS, max(_SAMPLE_VALUES // channels, 2000))


def _thinned(parts: list[Sample], seen: int, cutoff: float) -> Sample:
    draws, capacity = np.concatenate([part.draws for part in parts]), parts[0].capacity
    if len(draws) > capacity:
        cutoff = float(np.partition(draws, capacity)[capacity])
    kept = draws < cutoff
    starts = np.concatenate([part.starts for part in parts])
    starts[1:] |= ~kept[:-1]
    values = np.concatenate([part.values[part.draws < cutoff] for part in parts])
    return Sample(values, starts[kept], draws[kept], seen, cutoff)
