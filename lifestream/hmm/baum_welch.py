"""Baum–Welch, on a sample in memory or on a whole stream."""

from __future__ import annotations

from collections.abc import Callable, Reversible
from dataclasses import astuple, dataclass, replace
from operator import add

import numpy as np

from lifestream.core.arrays import Array
from lifestream.hmm import kernels
from lifestream.hmm.cells import N_CELLS, CellMap, Cells, Placement, rows_of
from lifestream.hmm.counts import Partition
from lifestream.hmm.filtering import Evidence
from lifestream.hmm.model import StateModel, blended
from lifestream.hmm.smoothing import normalise
from lifestream.hmm.stream import Chunk, Flags
from lifestream.hmm.student import moments

FLOOR = 1e-4
"""The uniform share of each distribution, so that no stream has a likelihood of zero."""
_TOLERANCE = 0.1, 1e-5
"""A climb stops at a gain in log-likelihood below the first, plus the second for each row."""


@dataclass(frozen=True, eq=False)
class Expectations:
    """Expected counts under a model. Those of separate streams add."""

    log_likelihood: float
    occupancy: Array
    moves: Array
    """(next state, state)."""
    emitted: Array
    """(cell, state)."""
    symbols: Array
    """(channel that holds symbols, symbol, state)."""
    moments: Array
    """Of the points, if the model has a smooth part."""

    def __add__(self, other: Expectations) -> Expectations:
        return Expectations(*map(add, astuple(self), astuple(other)))


Expect = Callable[[StateModel], Expectations]


@dataclass(frozen=True, eq=False)
class CodedRows(Placement):
    """Rows in memory, as their cells and points."""

    symbols: Cells
    """(channels that hold symbols, rows), if the channels are several."""
    starts: Flags

    @classmethod
    def of(cls, cells: Partition, chunk: Chunk) -> CodedRows:
        symbols = np.empty((0, len(chunk)), np.int16)
        if not isinstance(cells, CellMap):
            symbols = cells.symbol_cells(chunk.values)
        return cls(**vars(cells.place(chunk.values)), symbols=symbols, starts=chunk.starts)

    def __len__(self) -> int:
        return len(self.index)

    def taken(self, kept: Flags) -> CodedRows:
        """Return these rows, which start afresh after any that are left out."""
        rows = replace(self, starts=self.starts | np.append(False, ~kept[:-1]))
        return CodedRows(*(part.compress(kept, axis=-1) for part in vars(rows).values()))

    def log_cells(self, emission: Array) -> Array:
        """Return the log-density of each row's point under the cells, (states, rows)."""
        return np.log(rows_of(emission, self.index)).T + self.log_height

    def evidence(self, model: StateModel) -> tuple[Evidence, Array | float]:
        """Return the rows' evidence, with `weight`, and their weights in the smooth part's fit."""
        if not model.student and model.symbols is None:
            table = rows_of(model.emission**model.weight, self.index)
            return Evidence(table, model.weight * self.log_height, 0.0), 1.0
        parts, pull = [], np.ones(1)
        if model.student:
            logs, pull = model.student.weigh(self.points)
            parts.append((model.student.share, logs * (self.trust > 0)))
        if model.smooth_share < 1:
            parts.append((1 - model.smooth_share, self.log_cells(model.emission)))
        if model.symbols is not None:
            parts = [(share, logs + model.log_symbols(self.symbols)) for share, logs in parts]
        table, top = blended(parts)
        return Evidence(table**model.weight, model.weight * top, 0.0), pull

    def posterior(self, model: StateModel) -> Array:
        table = self.evidence(model)[0].table
        return model.forward_backward(table, self.starts, model.initial).posterior

    def expect(self, model: StateModel) -> Expectations:
        seen, pull = self.evidence(model)
        smoothed = model.forward_backward(seen.table, self.starts, model.initial)
        score = np.log(smoothed.likelihood).sum() + seen.log_scale.sum()
        return self.tally(model, smoothed.posterior, smoothed.moves, score, pull)

    def tally(
        self, model: StateModel, posterior: Array, moves: Array, score: float, pull: Array | float
    ) -> Expectations:
        """Return the expected counts, given each row's probability of each state."""
        emitted = np.zeros(model.emission.shape)
        kernels.add_by_cell(self.index, posterior, emitted)
        symbols = np.zeros((len(self.symbols), N_CELLS, model.n_states))
        for index, counts in zip(self.symbols, symbols, strict=True):
            kernels.add_by_cell(index, posterior, counts)
        sums = (
            moments(self.points, self.trust * posterior.T, pull) if model.student else np.zeros(1)
        )
        return Expectations(score, np.ones(len(self)) @ posterior, moves, emitted, symbols, sums)


def stream_expectations(model: StateModel, chunks: Reversible[Chunk]) -> Expectations:
    """Return the expected counts over a whole stream, in bounded memory."""
    parts: list[Expectations] = []
    for chunk, seen, smoothed in model.smooth(chunks):
        rows = CodedRows.of(model.cells, chunk)
        score = np.log(smoothed.likelihood).sum() + model.weight * seen.log_scale.sum()
        pull = model.student.weigh(rows.points)[1] if model.student else 1.0
        parts = [sum(parts, rows.tally(model, smoothed.posterior, smoothed.moves, score, pull))]
    return parts[0]


def maximise(
    model: StateModel, expected: Expectations, kernel: Array, earlier: Array
) -> StateModel:
    """Return the model that the counts suggest, with its cells' shares smoothed by `kernel`.

    The cells and the smooth part are each fitted to all of a state's rows. One row's worth of the
    `earlier` emissions and of the transitions is added, for a state that these rows lack.
    """
    symbols = None
    if len(expected.symbols):
        sizes = [len(alphabet) for alphabet in model.cells.alphabets if alphabet]
        symbols = np.zeros_like(expected.symbols)
        for table, counts, size in zip(symbols, expected.symbols, sizes, strict=True):
            table[:size] = normalise(counts[:size] + 1 / size, FLOOR)
    return replace(
        model,
        initial=normalise(expected.occupancy + 1),
        transition=normalise(expected.moves + model.transition, FLOOR / 10),
        emission=normalise(kernel @ expected.emitted + earlier, FLOOR),
        student=model.student and model.student.refitted(expected.moments, model.cells.finest),
        symbols=symbols,
    )


def climb(
    start: StateModel, expect: Expect, kernel: Array, passes: int
) -> tuple[float, StateModel]:
    """Return the last log-likelihood and the model, after up to `passes` of Baum–Welch."""
    model, last = start, -np.inf
    for _ in range(passes):
        expected = expect(model)
        model = maximise(model, expected, kernel, start.emission)
        least = _TOLERANCE[0] + _TOLERANCE[1] * model.weight * expected.occupancy.sum()
        if abs(expected.log_likelihood - last) < least:
            break
        last = expected.log_likelihood
    return expected.log_likelihood, model
