"""What the spectral model and the one with states have in common: a filter over a stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.hmm.cells import (
    Densities,
)
from lifestream.hmm.counts import Partition
from lifestream.hmm.stream import Chunk

MAX_STEPS = 100_000


def check_steps(steps: int) -> None:
    """Refuse a forecast of no steps, or of too many."""
    if not 1 <= steps <= MAX_STEPS:
        raise DataError(f"A forecast takes from 1 to {MAX_STEPS:,} steps, not {steps:,}.")


@dataclass(frozen=True, eq=False)
class Evidence:
    """What each row of a chunk says about its state."""

    table: Array
    """(rows, states): the row's density in each state, over the exponential of `log_scale`."""
    log_scale: Array
    log_volume: Array | float
    """Of the row's cell, if the model has only cells. It turns a density into a probability."""

    @property
    def surprise(self) -> Array:
        """(rows, states): −log P(the row | state)."""
        return -np.log(self.table + 1e-300) - (self.log_scale + self.log_volume)[:, None]


@dataclass(frozen=True, eq=False)
class Filtered:
    """A chunk, with what the model believed before it saw each row."""

    model: Model
    chunk: Chunk
    beliefs: Array
    """(rows + 1, states). The last is for the row after the chunk."""
    log_density: Array
    """Of each row given those before it, and NaN for an empty row."""
    log_volume: Array | float
    restarts: int = 0
    seen: Evidence | None = None
    """What the rows say of the states, if the model has any."""

    @property
    def predictive(self) -> Densities:
        return self.model.predictive(self.beliefs[:-1])

    @property
    def mean(self) -> Array:
        return self.model.mean(self.beliefs[:-1])


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """A model of the next value, given a belief that sums up the values so far."""

    cells: Partition
    initial: Array = axes("regime")
    """The belief at the start of a sequence, and after a gap."""

    @property
    def n_states(self) -> int:
        return len(self.initial)

    @property
    @abstractmethod
    def propagator(self) -> Array:
        """The matrix that moves a belief one step on when nothing is observed."""

    @abstractmethod
    def step(self, chunk: Chunk, belief: Array) -> Filtered:
        """Filter one chunk, from the belief before its first row."""

    @abstractmethod
    def predictive(self, beliefs: Array) -> Densities:
        """Return the density of the next value under each belief."""

    def mean(self, beliefs: Array) -> Array:
        """Return the mean of the next value under each belief."""
        return self.predictive(beliefs).mean

    @property
    def memory(self) -> float:
        """The number of rows over which the hidden state's influence falls by a factor of e."""
        if self.n_states == 1:
            return 0.0
        second = np.sort(np.abs(np.linalg.eigvals(self.propagator)))[-2]
        return float(-1 / np.log(np.clip(second, 1e-12, 1 - 1e-12)))

    def filter(self, chunks: Iterable[Chunk]) -> Iterator[Filtered]:
        """Filter a stream, holding one chunk at a time and one belief for each sequence."""
        beliefs: dict[str, Array] = {}
        for chunk in chunks:
            filtered = self.step(chunk, beliefs.get(chunk.sequence, self.initial))
            beliefs[chunk.sequence] = filtered.beliefs[-1].copy()
            yield filtered

    def forecast(self, chunks: Iterable[Chunk], steps: int) -> Densities:
        """Return the densities of the `steps` values that follow a stream's last row."""
        check_steps(steps)
        belief = self.initial
        for filtered in self.filter(chunks):
            belief = filtered.beliefs[-1]
        unknown = Chunk.unbroken(np.full((steps, len(self.cells.units)), np.nan))
        beliefs = []
        for chunk in unknown.split():
            ahead = self.step(chunk, belief).beliefs
            beliefs.append(ahead[:-1])
            belief = ahead[-1]
        return self.predictive(np.concatenate(beliefs))

    def log_likelihood(self, chunks: Iterable[Chunk]) -> float:
        """Return the log of the joint density of a stream's values."""
        return float(sum(np.nansum(filtered.log_density) for filtered in self.filter(chunks)))
