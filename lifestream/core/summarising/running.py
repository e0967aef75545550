"""One state's summary while its rows arrive. They are screened, summed and sampled in blocks."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import EPS, Rows, input_eps
from lifestream.core.errors import DataError
from lifestream.core.gross import GrossRows, GrossValues
from lifestream.core.indicators import with_indicators
from lifestream.core.moments import Moments, pooled_eps
from lifestream.core.sample import Reservoir, Sample
from lifestream.core.states import Summary
from lifestream.core.summarising.screening import extremes, gross_cells, squarable
from lifestream.core.summarising.sums import Scratch, ShiftedSums

WAITING_ROWS = 1024
"""Where states are interleaved, each one's rows wait until there are this many."""
_CONTEXT_ROWS = 64
SOUND = -1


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


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows of one state. Every field has an entry for each."""

    X: Rows
    keys: NDArray[np.uint64]
    target: Rows
    """A class's code, or a row of numbers that may be empty."""
    shards: NDArray[np.intp]
    places: NDArray[np.intp]
    """The row's place in its shard."""
    gross: NDArray[np.intp] | None = None
    """The `gross_columns`, once they are known."""

    def __len__(self) -> int:
        return len(self.X)

    def __getitem__(self, rows: Any) -> Block:
        parts: list[Any] = [None if part is None else part[rows] for part in vars(self).values()]
        return Block(*parts)

    @staticmethod
    def joined(blocks: list[Block]) -> Block:
        fields = zip(*(vars(block).values() for block in blocks), strict=True)
        parts: list[Any] = [None if same[0] is None else np.concatenate(same) for same in fields]
        return Block(*parts)


def gross_columns(
    X: Rows, skip: Collection[int], ends: tuple[Rows, Rows] | None = None
) -> NDArray[np.intp]:
    """For each row, a column in which it holds a gross value, or `SOUND`."""
    found, (rows, columns) = np.full(len(X), SOUND), gross_cells(X, skip, ends)
    found[rows] = columns
    return found


class RunningSummary:
    """The summary of one state's rows so far.

    Blocks of plain numbers share one set of sums. Blocks with gaps or categories differ in their
    indicators, so each gets its own moments, which are merged.

    `classes` gives each class's code, and `levels` the categories' levels by column and code. The
    caller adds to both as it meets more.
    """

    def __init__(
        self,
        scratch: Scratch,
        classes: Mapping[str, int],
        levels: Mapping[int, Mapping[float, str]],
        sampled: bool,
    ) -> None:
        self._scratch, self._classes, self._levels = scratch, classes, levels
        self._reservoir = Reservoir() if sampled else None
        self._sums: ShiftedSums | None = None
        self._merged: Moments | None = None
        self._gross: GrossRows | None = None
        self._waiting: list[Block] = []
        self._earlier: Rows | None = None
        self._input_eps, self._rows, self._n_waiting = EPS, 0, 0

    def add(self, block: Block, given: np.dtype[Any]) -> None:
        """`given` is the rows' type before any prefilter. The caller may overwrite them later."""
        self._input_eps = pooled_eps(self._input_eps, self._rows, input_eps(given), len(block))
        self._rows += len(block)
        if len(block) >= WAITING_ROWS:
            self._absorb(block)
            return
        X = block.X if block.X.flags.owndata else block.X.copy()
        self._waiting.append(replace(block, X=X, target=block.target.copy()))
        self._n_waiting += len(block)
        if self._n_waiting >= WAITING_ROWS:
            self._flush()

    def finish(self) -> Summary:
        self._flush()
        first, *others = filter(None, [self._sums.finish() if self._sums else None, self._merged])
        moments = replace(sum(others, first), input_eps=self._input_eps)
        return Summary(moments, self._reservoir.sample() if self._reservoir else None, self._gross)

    def _flush(self) -> None:
        if self._waiting:
            block, self._waiting, self._n_waiting = Block.joined(self._waiting), [], 0
            self._absorb(block)

    def _absorb(self, block: Block) -> None:
        ends = extremes(block.X)
        block = self._screened(block, ends)
        if not len(block):
            return
        X, target = block.X, block.target
        if self._levels or np.isnan(ends[0]).any():
            own = self._apart(block, self._scratch)
            with np.errstate(invalid="ignore", over="ignore"):
                self._merged = self._merged + own if self._merged else own
            squares = self._merged.scatter.diagonal()
        else:
            if self._sums:
                self._sums.add(X, target)
            else:
                self._sums = ShiftedSums(self._scratch, self._classes, X, target)
            squares = self._sums.squares
        if self._reservoir:
            self._offer(self._reservoir, block)
        self._earlier = X[-_CONTEXT_ROWS:].copy()
        if not np.isfinite(squares).all():
            size = np.nan_to_num(np.abs(X, dtype=np.float64), posinf=np.inf)
            row, column = np.unravel_index(np.argmax(size), size.shape)
            place = int(block.shards[row]), int(block.places[row]), int(column)
            raise UnsquarableError(*place, self._scratch.dtype.name)

    def _screened(self, block: Block, ends: tuple[Rows, Rows]) -> Block:
        """The block without its gross rows, which are set aside."""
        X, columns, earlier = block.X, block.gross, self._earlier
        if columns is None:
            if earlier is not None and len(X) < _CONTEXT_ROWS:  # too few to judge alone
                columns = gross_columns(np.concatenate([earlier, X]), self._levels)[-len(X) :]
            else:
                columns = gross_columns(X, self._levels, ends)
        gross = columns != SOUND
        if not gross.any() or (earlier is None and gross.all()):
            return block
        aside = block[gross]
        cells = np.column_stack([aside.shards, aside.places, columns[gross]]).tolist()
        usable = aside[squarable(aside.X)]
        found = GrossRows(
            GrossValues.of(cells),
            self._apart(usable, Scratch(np.dtype(np.float64))) if len(usable) else None,
        )
        self._gross = self._gross + found if self._gross else found
        return block[~gross]

    def _apart(self, block: Block, scratch: Scratch) -> Moments:
        """The moments of these rows alone, with any indicators that they need."""
        wide, indicators = with_indicators(block.X, self._levels)
        moments = ShiftedSums(scratch, self._classes, wide, block.target).finish()
        return replace(moments, indicators=indicators)

    def _offer(self, reservoir: Reservoir, block: Block) -> None:
        rows, target = reservoir.admit(block.keys, block.X.shape[1]), block.target
        if not len(rows):
            return
        labels = numbers = None
        if target.ndim == 1:
            labels = np.array(list(self._classes), dtype=object)[target[rows]]
        elif target.shape[1]:
            numbers = target[rows]
        reservoir.add(Sample(block.keys[rows], block.X[rows], labels, numbers))
