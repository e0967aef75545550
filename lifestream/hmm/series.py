"""An array, which may be on disk or lazy, read as a stream."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lifestream.core.errors import DataError
from lifestream.core.wording import listed
from lifestream.hmm.cells import PILOT_ROWS, pilot_sample
from lifestream.hmm.chunks import Chunk, Floats

_SLAB_VALUES = 1 << 20
_PILOT_SLABS = 16


class Series:
    """Rows, read a slab at a time from anything that has a shape and can be sliced.

    Parameters
    ----------
    values
        Of shape (rows,) or (rows, channels). NaN is a missing value.
    lengths
        The rows of each of several sequences that lie end to end.
    order
        Column names. A frame that has names is read in this order.
    """

    def __init__(
        self, values: Any, lengths: ArrayLike | None = None, order: Sequence[str] = ()
    ) -> None:
        if not hasattr(values, "shape"):
            values = _numbers(values)
        shape = tuple(values.shape)
        if len(shape) not in (1, 2) or shape[1:] == (0,):
            raise DataError(
                f"The series must be of shape (rows,) or (rows, channels), not {shape}."
            )
        self.row_shape = () if shape[1:] == (1,) else shape[1:]
        self.names = _names(values) if self.row_shape else ()
        self._order: slice | list[int] = slice(None)
        if self.names and order:
            if sorted(self.names) != sorted(order):
                raise DataError(
                    f"The model has the channels {listed(order)}, not {listed(self.names)}."
                )
            self._order = [self.names.index(name) for name in order]
        self._slab_rows = max(_SLAB_VALUES // math.prod(shape[1:]), 1)
        if np.isnan(shape[0]):
            raise DataError("The series has chunks of unknown size. Call compute_chunk_sizes().")
        self._values = getattr(values, "iloc", values)
        self.rows = int(shape[0])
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

    def pilot(self) -> Floats:
        """Return a sample of the known values, from slabs spread over the series."""
        slabs = range(0, self.rows, self._slab_rows)
        picks = np.linspace(0, len(slabs) - 1, min(len(slabs), _PILOT_SLABS)).round().astype(int)
        samples = [np.empty(0)]
        for pick in picks:
            values = self._slab(slabs[pick]).values
            share = PILOT_ROWS * len(values) // min(self.rows, _PILOT_SLABS * self._slab_rows)
            samples.append(pilot_sample(values[~np.isnan(values)], share))
        return np.concatenate(samples)

    def _slab(self, row: int) -> Chunk:
        values = _numbers(self._values[row : row + self._slab_rows])
        values = values.reshape(-1, *self.row_shape)[..., self._order]
        if len(infinite := np.nonzero(np.isinf(values))[0]):
            raise DataError(
                f"The series is infinite in row {row + infinite[0]:,}. "
                "Write NaN for a missing value."
            )
        chunk = Chunk.unbroken(values)
        first, last = np.searchsorted(self._starts, [row, row + len(values)])
        chunk.starts[self._starts[first:last] - row] = True
        return chunk


def _names(frame: Any) -> tuple[str, ...]:
    names = tuple(getattr(frame, "column_names", getattr(frame, "columns", ())))
    return names if all(isinstance(n, str) for n in names) and len({*names}) == len(names) else ()


def _numbers(values: Any) -> Floats:
    try:
        if (dtype := np.asanyarray(values[:1]).dtype).kind not in "biufO":
            raise TypeError(f"it holds {dtype}")
        if hasattr(values, "iloc"):  # pandas, whose nullable columns hold NA
            values = values.astype(np.float64)
        if np.ma.isMaskedArray(values):
            return np.ma.filled(values.astype(np.float64), np.nan)
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"The series must be an array of real numbers: {error}.") from error
