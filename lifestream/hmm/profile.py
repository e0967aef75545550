"""One pass of a model over a stream: how well it predicts, window by window."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream.core.errors import DataError
from lifestream.hmm.cells import MISSING
from lifestream.hmm.chunks import Chunk, Floats
from lifestream.hmm.drift import Blocks
from lifestream.hmm.model import Model

WINDOW_ROWS = 100
BLOCK_ROWS = (250, 10_000)
"""The least and the most that a block is given unasked."""
MAX_BLOCKS = 400


@dataclass(frozen=True)
class Scores:
    """How well a model predicted a stream one step ahead."""

    rows: int
    """Those with a value."""
    log_density: float | None
    """The mean over those rows."""
    mean_absolute_error: float | None
    """Of the predictive mean, over the rows that follow on from a known value."""
    persistence_error: float | None
    """Of repeating the last value, over the same rows. A useful forecast does better."""
    outside_share: float
    """The share of values beyond the learned range, which count as its end cells."""
    restart_share: float
    """The share of rows at which a spectral filter lost track."""


@dataclass(frozen=True, eq=False)
class Windows:
    """The anomaly score, a mean of −log P(cell | past), of consecutive windows of a stream."""

    size: int
    scores: Floats
    repeats: Floats
    """The share of each window's steps at which the value stays exactly the same."""
    sequences: NDArray[np.object_]
    ends: NDArray[np.int64]
    """The position of each window's last row within its sequence, from zero."""


@dataclass(frozen=True, eq=False)
class Profile:
    """All that is needed to judge one stream against another."""

    scores: Scores
    windows: Windows
    blocks: Blocks
    """A uniform sample of at most `MAX_BLOCKS`."""


def block_rows(model: Model) -> int:
    """Return a block length that outlasts the model's memory, as the permutation test needs."""
    return int(np.clip(10 * model.memory, *BLOCK_ROWS))


class _Grouper:
    """Cuts each sequence's items into groups of one size, across chunks."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._waiting: dict[str, NDArray[Any]] = {}
        self._latest: dict[str, NDArray[Any]] = {}

    def add(self, sequence: str, items: NDArray[Any]) -> NDArray[Any]:
        items = np.concatenate([self._waiting.get(sequence, items[:0]), items])
        whole = len(items) // self._size * self._size
        self._waiting[sequence] = items[whole:].copy()
        if whole:
            self._latest[sequence] = items[whole - self._size : whole].copy()
        return items[:whole].reshape(-1, self._size, items.shape[1])

    def closing(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield one more group for the items left over, filled up from the group before."""
        for sequence, latest in self._latest.items():
            if len(waiting := self._waiting[sequence]):
                yield sequence, np.concatenate([latest[len(waiting) :], waiting])[None]


class _Reservoir:
    """Keeps the blocks that drew the lowest random numbers."""

    def __init__(self, rows: int) -> None:
        self.blocks: Blocks = np.empty((0, rows, 2), dtype=np.uint8)
        self._draws = np.empty(0)
        self._rng = np.random.default_rng(0)

    def add(self, blocks: Blocks) -> None:
        if len(blocks):
            draws = np.concatenate([self._draws, self._rng.random(len(blocks))])
            kept = np.sort(np.argsort(draws)[:MAX_BLOCKS])
            self.blocks, self._draws = np.concatenate([self.blocks, blocks])[kept], draws[kept]


def _figures(windows: Floats) -> Floats:
    """From each row's surprise, value and place, return each window's score, repeats and end."""
    surprise, values, places = np.moveaxis(windows, 2, 0)
    repeats = np.mean(values[:, 1:] == values[:, :-1], axis=1)
    return np.column_stack([surprise.mean(axis=1), repeats, places[:, -1]])


def profile(
    model: Model, chunks: Iterable[Chunk], window: int = WINDOW_ROWS, block: int | None = None
) -> Profile:
    """Filter a stream once. Memory grows only by four numbers for each window.

    Parameters
    ----------
    model
        The model.
    chunks
        The stream.
    window
        Values in a window of the anomaly score. A sequence's last may overlap the one before.
    block
        Pairs in a block of the permutation test; by default `block_rows(model)`.
    """
    block = block_rows(model) if block is None else block
    if not (2 <= window <= 100_000 and 2 <= block <= 100_000):
        raise DataError(
            f"Windows and blocks take from 2 to 100,000 rows, not {window:,} and {block:,}."
        )
    windows, blocks, reservoir = _Grouper(window), _Grouper(block), _Reservoir(block)
    found: list[tuple[str, Floats]] = []
    position: dict[str, int] = {}
    latest: dict[str, float] = {}
    rows = pairs = outside = restarts = 0
    log_density = error = persistence = 0.0
    for filtered in model.filter(chunks):
        chunk, known = filtered.chunk, filtered.known
        before = np.append(latest.get(chunk.sequence, np.nan), chunk.values)
        latest[chunk.sequence], before = float(before[-1]), before[:-1]
        previous = model.cells.index(before)
        linked = known & (previous != MISSING) & ~chunk.starts
        rows += int(known.sum())
        pairs += int(linked.sum())
        outside += model.cells.count_outside(chunk.values)
        restarts += filtered.restarts
        log_density += float(filtered.log_density[known].sum())
        error += float(np.abs(chunk.values - filtered.mean)[linked].sum())
        persistence += float(np.abs(chunk.values - before)[linked].sum())

        first = position.get(chunk.sequence, 0)
        position[chunk.sequence] = first + len(chunk)
        places = first + np.arange(len(chunk))
        items = np.column_stack([-np.log(filtered.likelihood), chunk.values, places])
        if len(full := windows.add(chunk.sequence, items[known])):
            found.append((chunk.sequence, _figures(full)))
        cells = np.column_stack([filtered.index, previous])[linked].astype(np.uint8)
        reservoir.add(blocks.add(chunk.sequence, cells))
    found += [(name, _figures(last)) for name, last in windows.closing()]
    scores, repeats, ends = np.concatenate([np.empty((0, 3)), *(each for _, each in found)]).T
    names = np.array([name for name, each in found for _ in range(len(each))], dtype=object)
    return Profile(
        Scores(
            rows,
            log_density / rows if rows else None,
            error / pairs if pairs else None,
            persistence / pairs if pairs else None,
            outside / max(rows, 1),
            restarts / max(sum(position.values()), 1),
        ),
        Windows(window, scores, repeats, names, ends.astype(np.int64)),
        reservoir.blocks,
    )
