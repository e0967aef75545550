"""The moments kernel: centred blocks through BLAS, accumulated in float64."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import EPS, Array, Rows, outer
from lifestream.core.coding.intake import Intake
from lifestream.core.errors import DataError
from lifestream.core.gross import GrossRows, GrossValues
from lifestream.core.indicators import with_indicators
from lifestream.core.moments import Moments, pooled_eps
from lifestream.core.sample import Reservoir, Sample, row_keys
from lifestream.core.states import Summary
from lifestream.core.summarising.screening import MOST_SQUARABLE, extremes, gross_cells
from lifestream.core.threads import stop_if_abandoned
from lifestream_storage.levels import Levels, level_codes

Product = Literal["float32", "float64"]

# Long enough to hide the features² work that follows each product; short enough that a float32
# sum loses little, and that the centred block is still in cache when BLAS reads it.
BLOCK_ROWS = 4096
# Where states are interleaved, each one's rows wait until there are this many.
WAITING_ROWS = 1024
_CONTEXT_ROWS = 64

_NO_CLASS = -1
_SOUND, _UNSCREENED = -1, -2


@dataclass(frozen=True)
class Coded:
    """A column of text: row `i` holds `names[codes[i]]`."""

    codes: NDArray[Any]
    names: Sequence[str]


Target = Coded | Array | None
"""Classes, numbers of shape (rows, targets), or nothing."""


class UnsquarableError(DataError):
    """Rows hold infinity, or more than a few values that are too large to square."""

    def __init__(self, shard: int, row: int, column: int, dtype: str) -> None:
        super().__init__(shard, row, column, dtype)
        self.shard, self.row, self.column, self.dtype = shard, row, column, dtype

    def __str__(self) -> str:
        return (
            f"The rows hold infinity or values too large to square in {self.dtype}, as in "
            f"row {self.row}, column {self.column}."
        )


def input_eps(dtype: np.dtype[Any]) -> float:
    return max(float(np.finfo(dtype).eps), EPS) if dtype.kind == "f" else EPS


def summarise(
    X: Rows, states: Coded, target: Target = None, product: Product = "float64"
) -> dict[str, Summary]:
    """The summary of each state among these rows."""
    summariser = Summariser(product)
    summariser.add(X, states, target)
    return dict(summariser.finish())


class Summariser:
    """Running summaries of several states, fed with blocks of rows.

    Parameters
    ----------
    product
        The type in which each block's product is formed.
    only
        The states to summarise. Rows of other states are skipped.
    intake
        If it has a prefilter, rows are encoded and projected first.
    sampled
        Whether to keep a sample of each state's rows.
    """

    def __init__(
        self,
        product: Product,
        only: Collection[str] | None = None,
        intake: Intake | None = None,
        *,
        sampled: bool = True,
    ) -> None:
        self._sampled, self._intake = sampled, intake or Intake()
        self._levels: dict[int, dict[float, str]] = {}
        self._scratch = _Scratch(np.dtype(product))
        self._only = only
        self._prefilter = self._intake.prefilter
        self._running: dict[str, _Running] = {}
        self._seen: dict[str, int] = {}
        self._shard = 0
        self._classes: dict[str, int] = {}

    def start_shard(self, seen: Mapping[str, int], number: int = 0) -> None:
        """The next rows are from another shard, after `seen` rows of each state in it."""
        self._seen, self._shard = dict(seen), number

    def add(
        self,
        X: Rows,
        states: Coded,
        target: Target = None,
        partition: int = 0,
        partitions: int = 1,
        *,
        first_row: int = 0,
        levels: Levels | None = None,
    ) -> None:
        """Add rows, in which a gap is NaN. The caller may overwrite `X` afterwards.

        The rows, in order of state, are cut into equal `partitions`, and only one is added. So
        summarisers that work side by side have few states in common. `first_row` is the place
        of `X` in its shard, for naming gross values. `levels` are those of its categories.
        """
        targets: Any = np.empty((len(X), 0)) if target is None else target
        if isinstance(target, Coded):
            known = [self._classes.setdefault(name, len(self._classes)) for name in target.names]
            targets = np.array(known)[target.codes]
        gross_column = None
        if self._prefilter is not None:  # a projection would hide which column is at fault
            gross_column = _gross_columns(X, levels or ())
        else:
            for column, names in (levels or {}).items():
                codes = level_codes(names).tolist()
                self._levels.setdefault(column, {}).update(zip(codes, names, strict=True))
        begin, end = (len(X) * edge // partitions for edge in (partition, partition + 1))
        for name, own in _rows_by_state(states):
            skipped, rows = max(begin, 0), own[max(begin, 0) : max(end, 0)]
            begin, end = begin - len(own), end - len(own)
            if not len(rows) or (self._only is not None and name not in self._only):
                continue
            self._seen[name] = self._seen.get(name, 0) + skipped
            if name not in self._running:
                self._running[name] = _Running(
                    self._scratch, self._classes, self._levels, self._sampled
                )
            running = self._running[name]
            eps = input_eps(X.dtype)
            running.input_eps = pooled_eps(running.input_eps, running.rows, eps, len(rows))
            running.rows += len(rows)
            for start in range(0, len(rows), BLOCK_ROWS):
                stop_if_abandoned()
                picked = rows[start : start + BLOCK_ROWS]
                first, last = picked[0], picked[-1]
                where = slice(first, last + 1) if last - first + 1 == len(picked) else picked
                block, seen = X[where], self._seen[name]
                keys = row_keys(block[:, 0], seen)
                self._seen[name] = seen + len(block)
                places = np.repeat([[self._shard], [first_row], [_UNSCREENED]], len(block), 1).T
                places[:, 1] += np.arange(first, last + 1) if isinstance(picked, range) else picked
                if gross_column is not None:
                    block = self._intake.encoded(block)
                    with np.errstate(over="ignore", invalid="ignore"):
                        block, places[:, 2] = block @ self._prefilter, gross_column[where]
                running.add(block, keys, targets[where], places)

    def finish(self) -> Iterator[tuple[str, Summary]]:
        """Each state's summary in turn. Its running sums are released as it goes."""
        for name in sorted(self._running):
            yield name, self._running.pop(name).finish()


def _rows_by_state(states: Coded) -> Iterator[tuple[str, Any]]:
    codes = states.codes
    if not len(codes):
        return
    if codes.min() == codes.max():
        yield states.names[codes[0]], range(len(codes))
        return
    # NumPy's stable sort is a radix sort only for keys of 16 bits.
    order = np.argsort(codes.astype(np.uint16) if len(states.names) < 2**16 else codes, stable=True)
    counts = np.bincount(codes)
    ends = np.cumsum(counts)
    for code in np.flatnonzero(counts).tolist():
        yield states.names[code], order[ends[code] - counts[code] : ends[code]]


def _gross_columns(
    X: Rows, skip: Collection[int], ends: tuple[Rows, Rows] | None = None
) -> NDArray[np.intp]:
    """For each row, a column in which it holds a gross value, or `_SOUND`."""
    found, (rows, columns) = np.full(len(X), _SOUND), gross_cells(X, skip, ends)
    found[rows] = columns
    return found


class _Scratch:
    """Buffers that every block reuses, since fresh memory costs as much as the centring."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self._block = self._product = np.empty((0, 0), dtype)

    def buffers(self, rows: int, width: int) -> tuple[Rows, Rows]:
        if self._block.shape[1] != width:
            self._block = np.empty((BLOCK_ROWS, width), self.dtype)
            self._product = np.empty((width, width), self.dtype)
        return self._block[:rows], self._product


class _Running:
    """One state's sums about a fixed shift, which is the mean of some of its first rows.

    Blocks with gaps or categories differ in their indicators, so their moments are merged instead.
    """

    def __init__(
        self,
        scratch: _Scratch,
        classes: Mapping[str, int],
        levels: Mapping[int, Mapping[float, str]],
        sampled: bool,
    ) -> None:
        self._levels = levels
        self._merged: Moments | None = None
        self.input_eps, self.rows, self._sampled = EPS, 0, sampled
        self._scratch, self._classes = scratch, classes
        self._counts: dict[int, int] = {}
        self._sums: dict[int, Array] = {}
        self._waiting: list[tuple[Rows, NDArray[np.uint64], Rows, Rows]] = []
        self._gross: GrossRows | None = None
        self._earlier: Any = None
        self._n_waiting = 0
        self._reservoir = Reservoir()

    def add(self, X: Rows, keys: NDArray[np.uint64], target: Rows, places: Rows) -> None:
        """`target` holds a class's code for each row, or a row of numbers that may be empty.

        `places` holds each row's shard, its number there, and its gross column if that is known.
        """
        if len(X) >= WAITING_ROWS:
            self._screen(X, keys, target, places)
            return
        self._waiting.append((X if X.flags.owndata else X.copy(), keys, target.copy(), places))
        self._n_waiting += len(X)
        if self._n_waiting >= WAITING_ROWS:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self._screen(*map(np.concatenate, zip(*self._waiting, strict=True)))
            self._waiting, self._n_waiting = [], 0

    def _screen(self, X: Rows, keys: NDArray[np.uint64], target: Rows, places: Rows) -> None:
        ends, begun = extremes(X), self._earlier is not None
        if places[0, 2] == _UNSCREENED:
            if begun and len(X) < _CONTEXT_ROWS:  # a last few rows are judged beside earlier ones
                beside = np.concatenate([self._earlier, X])
                places[:, 2] = _gross_columns(beside, self._levels)[-len(X) :]
            else:
                places[:, 2] = _gross_columns(X, self._levels, ends)
        if (gross := places[:, 2] != _SOUND).any() and (begun or not gross.all()):
            self._set_aside(X[gross], target[gross], places[gross])
            X, keys, target = X[~gross], keys[~gross], target[~gross]
            places = places[~gross]
        if not len(X):
            return
        if self._levels or np.isnan(ends[0]).any():
            own = self._apart(X, target, self._scratch)
            with np.errstate(invalid="ignore", over="ignore"):
                self._merged = self._merged + own if self._merged else own
            squares = self._merged.scatter.diagonal()
        else:
            self._absorb(X, target)
            squares = self._triangle[np.cumsum(np.arange(1, self._width + 1)) - 1]
        if self._sampled:
            self._offer(X, keys, target)
        self._earlier = X[-_CONTEXT_ROWS:].copy()
        if not np.isfinite(squares).all():
            size = np.nan_to_num(np.abs(X, dtype=np.float64), posinf=np.inf)
            row, column = np.unravel_index(np.argmax(size), size.shape)
            shard, number, _ = places[row].tolist()
            raise UnsquarableError(shard, number, int(column), self._scratch.dtype.name)

    def _set_aside(self, X: Rows, target: Rows, places: Rows) -> None:
        values = GrossValues() + GrossValues(len(X), tuple(map(tuple, places.tolist())))
        moments, usable = None, ~np.any(np.abs(X, dtype=np.float64) >= MOST_SQUARABLE, axis=1)
        if usable.any():
            moments = self._apart(X[usable], target[usable], _Scratch(np.dtype(np.float64)))
        found = GrossRows(values, moments)
        self._gross = self._gross + found if self._gross else found

    def _apart(self, X: Rows, target: Rows, scratch: _Scratch) -> Moments:
        """The moments of these rows alone, with any indicators that they need."""
        wide, indicators = with_indicators(X, self._levels)
        apart = _Running(scratch, self._classes, {}, sampled=False)
        apart._absorb(wide, target)
        with np.errstate(invalid="ignore", over="ignore"):  # `_screen` reports these
            return replace(apart._moments(), indicators=indicators)

    def _absorb(self, X: Rows, target: Rows) -> None:
        n, m = X.shape
        numbers = target if target.ndim == 2 else np.empty((n, 0))
        centred, product = self._scratch.buffers(n, m + numbers.shape[1])
        with np.errstate(invalid="ignore", over="ignore"):  # `_screen` reports these
            if not self._counts:
                some = slice(None, None, max(n // 128, 1))
                wide_enough = np.result_type(X.dtype, centred.dtype)
                self._shift = X[some].mean(axis=0, dtype=np.float64).astype(wide_enough)
                self._target_shift = numbers[some].mean(axis=0)
                # Half a matrix, so that a task has room for more states.
                self._width = width = len(product)
                self._triangle = np.zeros(width * (width + 1) // 2)
            np.subtract(X, self._shift, out=centred[:, :m], casting="same_kind")
            centred[:, m:] = numbers - self._target_shift
            self._triangle += np.matmul(centred.T, centred, out=product)[_lower(len(product))]
            for cell, count, sums in _cell_sums(centred, target):
                self._counts[cell] = self._counts.get(cell, 0) + count
                self._sums[cell] = self._sums.get(cell, 0.0) + sums.astype(np.float64)

    def _offer(self, X: Rows, keys: NDArray[np.uint64], target: Rows) -> None:
        rows = self._reservoir.admit(keys, X.shape[1])
        if not len(rows):
            return
        labels = numbers = None
        if target.ndim == 1:
            labels = np.array(list(self._classes), dtype=object)[target[rows]]
        elif target.shape[1]:
            numbers = target[rows]
        self._reservoir.add(Sample(keys[rows], X[rows], labels, numbers))

    def finish(self) -> Summary:
        self._flush()
        first, *others = filter(None, [self._moments() if self._counts else None, self._merged])
        moments = replace(sum(others, first), input_eps=self.input_eps)
        return Summary(moments, self._reservoir.sample(), self._gross)

    def _moments(self) -> Moments:
        names = list(self._classes)
        cells = sorted(self._counts, key=lambda cell: "" if cell == _NO_CLASS else names[cell])
        counts = np.array([self._counts[cell] for cell in cells], dtype=float)
        offsets = np.array([self._sums[cell] for cell in cells]) / counts[:, None]
        between = offsets * np.sqrt(counts)[:, None]
        scatter, lower = np.empty((self._width, self._width)), _lower(self._width)
        scatter[lower] = scatter.T[lower] = self._triangle
        del self._triangle
        scatter -= outer(between)
        return Moments(
            counts,
            np.concatenate([self._shift, self._target_shift]) + offsets,
            scatter,
            tuple(names[cell] for cell in cells if cell != _NO_CLASS),
            len(self._target_shift),
            input_eps(self._scratch.dtype),
        )


@lru_cache(maxsize=1)
def _lower(width: int) -> NDArray[np.bool_]:
    return np.tri(width, dtype=bool)


def _cell_sums(block: Rows, target: Rows) -> Iterator[tuple[int, int, Rows]]:
    n = len(block)
    if target.ndim == 2:
        yield _NO_CLASS, n, np.ones(n, block.dtype) @ block
        return
    from scipy.sparse import csc_array

    counts = np.bincount(target)
    cells = (np.cumsum(counts > 0) - 1)[target]
    sums = csc_array((np.ones(n, block.dtype), cells, np.arange(n + 1))) @ block
    for code, row in zip(np.flatnonzero(counts).tolist(), sums, strict=True):
        yield code, int(counts[code]), row
