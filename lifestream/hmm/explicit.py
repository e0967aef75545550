"""A hidden Markov model with its transitions and emissions written out."""

from __future__ import annotations

from collections.abc import Iterator, Reversible
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import axes
from lifestream.core.errors import DataError
from lifestream.hmm import kernels
from lifestream.hmm.cells import Cells
from lifestream.hmm.chunks import Chunk, Floats
from lifestream.hmm.model import Filtered, Model
from lifestream.hmm.predictive import Predictive
from lifestream.hmm.smoothing import normalise


class NoStatesError(DataError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works on an estimator's state attributes."""


@dataclass(frozen=True, eq=False)
class ExplicitModel(Model):
    """A model whose belief is the probability of each hidden state."""

    transition: Floats = axes("next_regime", "regime")
    """`transition[i, j]` is P(next state i | state j)."""
    emission: Floats = axes("cell", "regime")
    """`emission[g, j]` is P(cell g | state j)."""

    @property
    def propagator(self) -> Floats:
        return self.transition

    @property
    def emissions(self) -> Predictive:
        """The density of the values in each state."""
        return Predictive(self.cells, self.emission.T)

    def predictive(self, beliefs: Floats) -> Predictive:
        return Predictive(self.cells, beliefs @ self.emission.T)

    def mean(self, beliefs: Floats) -> Floats:
        return beliefs @ self.emissions.mean

    def step(self, chunk: Chunk, belief: Floats) -> Filtered:
        index = self.cells.index(chunk.values)
        beliefs, likelihood = np.empty((len(chunk) + 1, self.n_states)), np.empty(len(chunk))
        beliefs[0] = belief
        kernels.forward(
            np.ascontiguousarray(self.transition),
            np.ascontiguousarray(self.emission),
            self.initial,
            index,
            chunk.starts,
            beliefs,
            likelihood,
        )
        return Filtered(self, chunk, index, beliefs, likelihood)

    def updated(self, filtered: Filtered) -> Floats:
        """Return P(state at t | rows up to and including t)."""
        evidence = np.where(filtered.known[:, None], self.emission[filtered.index], 1.0)
        return filtered.beliefs[:-1] * evidence / filtered.likelihood[:, None]

    def smooth(self, chunks: Reversible[Chunk]) -> Iterator[tuple[Filtered, Floats]]:
        """Yield each chunk in order, with P(state at t | the whole stream).

        This is exact forward–backward. The stream is read twice, backwards first, and only one
        vector for each chunk is kept in between.
        """
        latest: dict[str, Floats] = {}
        checkpoints = []
        for chunk in reversed(chunks):
            checkpoints.append(latest.get(chunk.sequence, np.ones(self.n_states)))
            futures = self._futures(chunk, self.cells.index(chunk.values), checkpoints[-1])
            latest[chunk.sequence] = futures[0].copy()
        for filtered in self.filter(chunks):
            futures = self._futures(filtered.chunk, filtered.index, checkpoints.pop())
            posterior = self.updated(filtered) * futures[1:]
            yield filtered, posterior / posterior.sum(axis=1, keepdims=True)

    def _futures(self, chunk: Chunk, index: Cells, last: Floats) -> Floats:
        futures = np.empty((len(chunk) + 1, self.n_states))
        futures[-1] = last
        kernels.backward(
            np.ascontiguousarray(self.transition.T),
            np.ascontiguousarray(self.emission),
            index,
            chunk.starts,
            futures,
        )
        return futures

    def ordered(self) -> ExplicitModel:
        """Return the same model with its states numbered by rising mean."""
        order = np.argsort(self.emissions.mean, kind="stable")
        return ExplicitModel(
            self.cells,
            self.initial[order],
            self.transition[np.ix_(order, order)],
            np.ascontiguousarray(self.emission[:, order]),
        )

    def sample(self, rows: int, rng: np.random.Generator) -> tuple[Floats, NDArray[np.intp]]:
        """Draw a series, and return its values and hidden states."""
        states = np.empty(rows, dtype=np.intp)
        thresholds = np.cumsum(self.transition.T, axis=1)[:, :-1]
        current = np.cumsum(self.initial)[:-1]
        for row, draw in enumerate(rng.random(rows)):
            states[row] = state = current.searchsorted(draw)
            current = thresholds[state]
        values = np.empty(rows)
        for state, cumulative in enumerate(np.cumsum(self.emission.T, axis=1)):
            draws = rng.random(np.count_nonzero(states == state))
            values[states == state] = np.interp(draws, np.r_[0, cumulative], self.cells.edges)
        return values, states


def stationary(transition: Floats) -> Floats:
    """Return the distribution that `transition` leaves unchanged."""
    values, vectors = np.linalg.eig(transition)
    return normalise(np.abs(vectors[:, np.argmax(values.real)]))


def require_states(model: Model) -> ExplicitModel:
    """Return the model if it is explicit, and otherwise say how to get one that is."""
    if not isinstance(model, ExplicitModel):
        raise NoStatesError(
            "A spectral model predicts values but has no states to show. Fit the polished model."
        )
    return model
