"""One pass of a model over a stream: how well it predicts, window by window."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.hmm.filtering import Filtered, Model
from lifestream.hmm.model import StateModel
from lifestream.hmm.stream import Chunk

WINDOW_ROWS = 100
FIGURES = ("level", "jump", "roughness", "stuck")
"""A window's mean; its change from the window before; the root of the mean absolute step; and
the share of steps at which the value stays exactly the same."""
REGIME_FIGURES = ("misfit", "order", "rarity")
"""Means over a window's rows, in nats: how much more surprising each is in its own regime than
that regime's rows are; how surprising that regime is after the earlier rows; and how rare it is."""
BLOCK_ROWS = (250, 10_000)
"""The least and the most that a block is given unasked."""
MAX_BLOCKS = 400

Blocks = NDArray[np.uint8]
"""(blocks, pairs, 2): the cells of `(x[t + 1], x[t])`, over stretches of one length."""


@dataclass(frozen=True)
class Scores:
    """How well a model predicted a stream one step ahead."""

    rows: int
    """Those with a value."""
    log_density: float | None
    """The mean over those rows."""
    mean_absolute_error: float | None
    """Of the predictive mean, over the values that follow on from a known one.

    Several channels are averaged, each in its own standard deviations.
    """
    persistence_error: float | None
    """Of repeating the last value, over the same rows. A useful forecast does better."""
    outside_share: float
    """The share of values beyond the learned range, which count as its end cells."""
    restart_share: float
    """The share of rows at which a spectral filter lost track."""


@dataclass(frozen=True, eq=False)
class Windows:
    """The anomaly score, a mean of −log P(row | past), of consecutive windows of a stream."""

    size: int
    scores: Array
    """NaN if most of the window's rows lack a channel."""
    figures: Array
    """(windows, 4, channels): each channel's `FIGURES`, and NaN where most of it is missing."""
    sequences: NDArray[np.object_]
    ends: NDArray[np.int64]
    """The position of each window's last row within its sequence, from zero."""
    regime_figures: Array
    """(windows, 3): the `REGIME_FIGURES`, which are NaN for a spectral model."""


@dataclass(frozen=True, eq=False)
class Profile:
    """All that is needed to judge one stream against another."""

    scores: Scores
    windows: Windows
    block: int
    densities: Array
    """(blocks, features, features): the density of pairs in a sample of at most `MAX_BLOCKS`."""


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


def _summaries(windows: Array) -> Array:
    """Reduce each window's rows of (place, start, four surprises, values...) to one row.

    It holds the last place, whether a run starts, the four means, and then each channel's level,
    roughness and share of repeats.
    """
    places, starts, values = windows[:, :, 0], windows[:, :, 1], windows[:, :, 6:]
    steps = np.abs(np.diff(values, axis=1))
    steps[starts[:, 1:] == 1] = np.nan
    return np.column_stack(
        [
            places[:, -1],
            starts.max(axis=1),
            _mean(windows[:, :, 2:]),
            np.sqrt(_mean(steps)),
            _mean(1 - np.sign(steps)),
        ]
    )


def _mean(values: Array) -> Array:
    """Return the mean along the second axis, and NaN where under half is known."""
    known = np.count_nonzero(~np.isnan(values), axis=1)
    return np.nansum(values, axis=1) / np.where(2 * known >= values.shape[1], known, np.nan)


def _windows(size: int, summaries: dict[str, list[Array]], channels: int) -> Windows:
    rows = np.concatenate([np.empty((0, 6 + 3 * channels)), *chain(*summaries.values())])
    counts = [sum(map(len, parts)) for parts in summaries.values()]
    names = np.repeat(np.array(list(summaries), dtype=object), counts)
    level, roughness, stuck = np.split(rows[:, 6:], 3, axis=1)
    jump = np.full_like(level, np.nan)
    joined = (names[1:] == names[:-1]) & (rows[1:, 1] + rows[:-1, 1] == 0)
    jump[1:][joined] = np.diff(level, axis=0)[joined]
    figures = np.stack([level, jump, roughness, stuck], axis=1)
    return Windows(size, rows[:, 2], figures, names, rows[:, 0].astype(np.int64), rows[:, 3:6])


def _surprises(filtered: Filtered) -> Array:
    """Return −log P(row | past) and the `REGIME_FIGURES` of each row, or NaN if it has a gap.

    The first is the sum of the row's surprise in its regime, and the divergence of the regime's
    probabilities after the row from those before it.
    """
    figures = np.full((len(filtered.chunk), 4), np.nan)
    figures[:, 0] = -filtered.log_density - filtered.log_volume
    if (seen := filtered.seen) and isinstance(model := filtered.model, StateModel):
        after = filtered.beliefs[:-1] * seen.table
        after /= after.sum(axis=1, keepdims=True)
        in_regime = np.einsum("ij,ij->i", after, seen.surprise)
        figures[:, 1], figures[:, 2] = (
            in_regime - after @ model.entropies,
            figures[:, 0] - in_regime,
        )
        figures[:, 3] = -after @ np.log(model.shares)
    figures[np.isnan(filtered.chunk.values).any(axis=1)] = np.nan
    return figures


def profile(
    model: Model,
    chunks: Iterable[Chunk],
    window: int = WINDOW_ROWS,
    block: int | None = None,
    *,
    windowed: bool = True,
) -> Profile:
    """Filter a stream once. Memory grows only by a few numbers for each window.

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
    windowed
        Without it no windows or blocks are kept, and memory does not grow with the stream.
    """
    block = block_rows(model) if block is None else block
    if not (2 <= window <= 100_000 and 2 <= block <= 100_000):
        raise DataError(
            f"Windows and blocks take from 2 to 100,000 rows, not {window:,} and {block:,}."
        )
    windows, blocks, reservoir = _Grouper(window), _Grouper(block), _Reservoir(block)
    summaries: dict[str, list[Array]] = defaultdict(list)
    position: dict[str, int] = {}
    latest: dict[str, tuple[Array, int]] = {}
    unknown = np.full(len(model.cells.units), np.nan)
    numeric = np.where(np.isnan(model.cells.units), np.nan, 1)
    rows = steps = outside = restarts = 0
    log_density = error = persistence = 0.0
    for filtered in model.filter(chunks):
        chunk, known, values = filtered.chunk, filtered.chunk.known, filtered.chunk.values
        index = model.cells.index(values)
        last, last_cell = latest.get(chunk.sequence, (unknown, 0))
        latest[chunk.sequence] = values[-1].copy(), int(index[-1])
        before, previous = np.vstack([last, values[:-1]]), np.append(last_cell, index[:-1])
        moved = np.abs(values - before) / model.cells.units
        linked = ~np.isnan(moved) & ~chunk.starts[:, None]
        rows += int(known.sum())
        steps += int(linked.sum())
        outside += model.cells.count_outside(chunk.values)
        restarts += filtered.restarts
        log_density += float(filtered.log_density[known].sum())
        error += float(
            (np.abs(values - filtered.mean.reshape(values.shape)) / model.cells.units)[linked].sum()
        )
        persistence += float(moved[linked].sum())

        first = position.get(chunk.sequence, 0)
        position[chunk.sequence] = first + len(chunk)
        if not windowed:
            continue
        places = first + np.arange(len(chunk))
        items = np.column_stack([places, chunk.starts, _surprises(filtered), values / numeric])
        if len(full := windows.add(chunk.sequence, items[known])):
            summaries[chunk.sequence].append(_summaries(full))
        whole = ~np.isnan(values + before).any(axis=1) & ~chunk.starts
        reservoir.add(
            blocks.add(chunk.sequence, np.column_stack([index, previous])[whole].astype(np.uint8))
        )
    for name, closing in windows.closing():
        summaries[name].append(_summaries(closing))
    features = model.cells.features
    densities = np.empty((len(reservoir.blocks), features.shape[1], features.shape[1]))
    for density, pairs in zip(densities, reservoir.blocks, strict=True):
        density[:] = features[pairs[:, 0]].T @ features[pairs[:, 1]] / block
    return Profile(
        Scores(
            rows,
            log_density / rows if rows else None,
            error / steps if steps else None,
            persistence / steps if steps else None,
            outside / max(rows, 1),
            restarts / max(sum(position.values()), 1),
        ),
        _windows(window, summaries, len(model.cells.units)),
        block,
        densities,
    )
