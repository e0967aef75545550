"""What the spectral and the explicit model have in common: a filter over a stream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import axes
from lifestream.core.errors import DataError
from lifestream.hmm.cells import MISSING, Cells, Partition
from lifestream.hmm.chunks import Chunk, Floats
from lifestream.hmm.predictive import Densities

MAX_STEPS = 100_000


def check_steps(steps: int) -> None:
    """Refuse a forecast of no steps, or of too many."""
    if not 1 <= steps <= MAX_STEPS:
        raise DataError(f"A forecast takes from 1 to {MAX_STEPS:,} steps, not {steps:,}.")


@dataclass(frozen=True, eq=False)
class Filtered:
    """A chunk, with what the model believed before it saw each row."""

    model: Model
    chunk: Chunk
    index: Cells
    beliefs: Floats
    """(rows + 1, states). The last is for the row after the chunk."""
    likelihood: Floats
    """P(a row's cell | the rows before it), which is one for a missing value."""
    log_volume: Floats
    """Takes the log of each row's likelihood to that of its density."""
    restarts: int = 0

    @property
    def known(self) -> NDArray[np.bool_]:
        return self.index != MISSING

    @property
    def predictive(self) -> Densities:
        return self.model.predictive(self.beliefs[:-1])

    @property
    def mean(self) -> Floats:
        return self.model.mean(self.beliefs[:-1])

    @property
    def log_density(self) -> Floats:
        """Of each value given the rows before it, and NaN for a missing value."""
        return np.where(self.known, np.log(self.likelihood) - self.log_volume, np.nan)


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """A model of the next value, given a belief that sums up the values so far."""

    cells: Partition
    initial: Floats = axes("regime")
    """The belief at the start of a sequence, and after a gap."""

    @property
    def n_states(self) -> int:
        return len(self.initial)

    @property
    def units(self) -> Floats:
        """What each channel's errors are divided by, of the shape of one row."""
        return np.ones(())

    @property
    @abstractmethod
    def propagator(self) -> Floats:
        """The matrix that moves a belief one step on when nothing is observed."""

    @abstractmethod
    def step(self, chunk: Chunk, belief: Floats) -> Filtered:
        """Filter one chunk, from the belief before its first row."""

    @abstractmethod
    def predictive(self, beliefs: Floats) -> Densities:
        """Return the density of the next value under each belief."""

    def mean(self, beliefs: Floats) -> Floats:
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
        beliefs: dict[str, Floats] = {}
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
        unknown = Chunk.unbroken(np.full((steps, *self.units.shape), np.nan))
        beliefs = []
        for chunk in unknown.split():
            ahead = self.step(chunk, belief).beliefs
            beliefs.append(ahead[:-1])
            belief = ahead[-1]
        return self.predictive(np.concatenate(beliefs))

    def log_likelihood(self, chunks: Iterable[Chunk]) -> float:
        """Return the log of the joint density of a stream's values."""
        return float(sum(np.nansum(filtered.log_density) for filtered in self.filter(chunks)))
