"""A hidden Markov model with its transitions and emissions written out."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Reversible
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import axes
from lifestream.core.errors import DataError
from lifestream.hmm import kernels
from lifestream.hmm.cells import CellMap, Cells
from lifestream.hmm.chunks import Chunk, Floats
from lifestream.hmm.model import Filtered, Model
from lifestream.hmm.predictive import Densities, Predictive
from lifestream.hmm.smoothing import normalise


class NoStatesError(DataError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works on an estimator's state attributes."""


@dataclass(frozen=True, eq=False)
class Evidence:
    """What each row of a chunk says about the state."""

    index: Cells
    table: Floats
    lookup: Cells
    """Row `t` has the likelihood `table[lookup[t], j]` in state `j`, or one if that is -1."""
    log_volume: Floats


@dataclass(frozen=True, eq=False)
class StateModel(Model):
    """A model whose belief is the probability of each hidden state."""

    transition: Floats = axes("next_regime", "regime")
    """`transition[i, j]` is P(next state i | state j)."""
    emission: Floats = axes("cell", "regime")
    """`emission[g, j]` is P(cell g | state j)."""
    _: KW_ONLY
    weight: float = 1.0
    """The power of each row's likelihood in decoding. Below one if rows repeat their neighbours."""

    @abstractmethod
    def evidence(self, values: Floats) -> Evidence:
        """Return the likelihood of each row in each state."""

    @abstractmethod
    def emit(self, states: NDArray[np.intp], rng: np.random.Generator) -> Floats:
        """Draw one row in each of these states."""

    @property
    def propagator(self) -> Floats:
        return self.transition

    @property
    def emissions(self) -> Densities:
        """The density of the values in each state."""
        return self.predictive(np.eye(self.n_states))

    def mean(self, beliefs: Floats) -> Floats:
        return beliefs @ self.emissions.mean

    def step(self, chunk: Chunk, belief: Floats) -> Filtered:
        return self._forward(chunk, self.evidence(chunk.values), belief)

    def smooth(self, chunks: Reversible[Chunk]) -> Iterator[tuple[Filtered, Floats]]:
        """Yield each chunk in order, with P(state at t | the whole stream)."""
        return ((filtered, posterior) for filtered, _, posterior in self.sweep(chunks))

    def sweep(self, chunks: Reversible[Chunk]) -> Iterator[tuple[Filtered, Floats, Floats]]:
        """Yield each chunk, with P(state at t) given the rows up to t, and given all of them.

        This is exact forward–backward, with `weight`. The stream is read twice, backwards first,
        and only one vector for each chunk is kept in between.
        """
        latest: dict[str, Floats] = {}
        checkpoints = []
        for chunk in reversed(chunks):
            checkpoints.append(latest.get(chunk.sequence, np.ones(self.n_states)))
            futures = self._futures(chunk, self._weighed(chunk), checkpoints[-1])
            latest[chunk.sequence] = futures[0].copy()
        latest.clear()
        for chunk in chunks:
            seen = self._weighed(chunk)
            filtered = self._forward(chunk, seen, latest.get(chunk.sequence, self.initial))
            latest[chunk.sequence] = filtered.beliefs[-1].copy()
            evidence = np.where(filtered.known[:, None], seen.table[seen.lookup], 1.0)
            updated = filtered.beliefs[:-1] * evidence / filtered.likelihood[:, None]
            posterior = updated * self._futures(chunk, seen, checkpoints.pop())[1:]
            yield filtered, updated, posterior / posterior.sum(axis=1, keepdims=True)

    def reordered(self, order: NDArray[np.intp]) -> Self:
        """Return the same model, in which state `i` is this one's `order[i]`."""
        return replace(
            self,
            initial=self.initial[order],
            transition=self.transition[np.ix_(order, order)],
            emission=np.ascontiguousarray(self.emission[:, order]),
        )

    def path(self, rows: int, rng: np.random.Generator) -> NDArray[np.intp]:
        """Draw the hidden states of a series."""
        states = np.empty(rows, dtype=np.intp)
        thresholds = np.cumsum(self.transition.T, axis=1)[:, :-1]
        current = np.cumsum(self.initial)[:-1]
        for row, draw in enumerate(rng.random(rows)):
            states[row] = state = current.searchsorted(draw)
            current = thresholds[state]
        return states

    def sample(self, rows: int, rng: np.random.Generator) -> tuple[Floats, NDArray[np.intp]]:
        """Draw a series, and return its values and hidden states."""
        states = self.path(rows, rng)
        return self.emit(states, rng), states

    def _weighed(self, chunk: Chunk) -> Evidence:
        seen = self.evidence(chunk.values)
        return replace(seen, table=seen.table**self.weight)

    def _forward(self, chunk: Chunk, seen: Evidence, belief: Floats) -> Filtered:
        beliefs, likelihood = np.empty((len(chunk) + 1, self.n_states)), np.empty(len(chunk))
        beliefs[0] = belief
        kernels.forward(
            np.ascontiguousarray(self.transition),
            np.ascontiguousarray(seen.table),
            self.initial,
            seen.lookup,
            chunk.starts,
            beliefs,
            likelihood,
        )
        return Filtered(self, chunk, seen.index, beliefs, likelihood, seen.log_volume)

    def _futures(self, chunk: Chunk, seen: Evidence, last: Floats) -> Floats:
        futures = np.empty((len(chunk) + 1, self.n_states))
        futures[-1] = last
        kernels.backward(
            np.ascontiguousarray(self.transition.T),
            np.ascontiguousarray(seen.table),
            seen.lookup,
            chunk.starts,
            futures,
        )
        return futures


@dataclass(frozen=True, eq=False)
class ExplicitModel(StateModel):
    """The hidden states of one channel."""

    cells: CellMap

    @property
    def emissions(self) -> Predictive:
        return Predictive(self.cells, self.emission.T)

    def predictive(self, beliefs: Floats) -> Predictive:
        return Predictive(self.cells, beliefs @ self.emission.T)

    def evidence(self, values: Floats) -> Evidence:
        index = self.cells.index(values)
        return Evidence(index, self.emission, index, np.log(self.cells.widths)[index])

    def emit(self, states: NDArray[np.intp], rng: np.random.Generator) -> Floats:
        values = np.empty(len(states))
        for state, cumulative in enumerate(np.cumsum(self.emission.T, axis=1)):
            draws = rng.random(np.count_nonzero(states == state))
            values[states == state] = np.interp(draws, np.r_[0, cumulative], self.cells.edges)
        return values

    def ordered(self) -> ExplicitModel:
        """Return the same model with its states numbered by rising mean."""
        return self.reordered(np.argsort(self.emissions.mean, kind="stable"))


def stationary(transition: Floats) -> Floats:
    """Return the distribution that `transition` leaves unchanged."""
    values, vectors = np.linalg.eig(transition)
    return normalise(np.abs(vectors[:, np.argmax(values.real)]))


def require_states(model: Model) -> StateModel:
    """Return the model if it is explicit, and otherwise say how to get one that is."""
    if not isinstance(model, StateModel):
        raise NoStatesError(
            "A spectral model predicts values but has no states to show. Fit the polished model."
        )
    return model
