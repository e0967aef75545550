"""Models as filters over a stream, and the hidden Markov model with its states written out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Reversible
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self, cast

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.hmm import kernels
from lifestream.hmm.cells import (
    MISSING,
    CellMap,
    Cells,
    Densities,
    Evidence,
    JointPredictive,
    Predictive,
)
from lifestream.hmm.counts import Partition
from lifestream.hmm.smoothing import normalise
from lifestream.hmm.stream import CHUNK_ROWS, Chunk, Flags
from lifestream.hmm.traits import Trait

_KEPT_VALUES = 1 << 21
"""How much evidence a backward pass keeps, so that the forward pass need not work it out again."""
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
    beliefs: Array
    """(rows + 1, states). The last is for the row after the chunk."""
    likelihood: Array
    """P(a row's cell | the rows before it), which is one for a missing value."""
    log_volume: Array
    """Takes the log of each row's likelihood to that of its density."""
    restarts: int = 0

    @property
    def known(self) -> Flags:
        return self.index != MISSING

    @property
    def predictive(self) -> Densities:
        return self.model.predictive(self.beliefs[:-1])

    @property
    def mean(self) -> Array:
        return self.model.mean(self.beliefs[:-1])

    @property
    def log_density(self) -> Array:
        """Of each value given the rows before it, and NaN for a missing value."""
        return np.where(self.known, np.log(self.likelihood) - self.log_volume, np.nan)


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
        unknown = Chunk.unbroken(np.full((steps, len(self.cells.scale)), np.nan))
        beliefs = []
        for chunk in unknown.split():
            ahead = self.step(chunk, belief).beliefs
            beliefs.append(ahead[:-1])
            belief = ahead[-1]
        return self.predictive(np.concatenate(beliefs))

    def log_likelihood(self, chunks: Iterable[Chunk]) -> float:
        """Return the log of the joint density of a stream's values."""
        return float(sum(np.nansum(filtered.log_density) for filtered in self.filter(chunks)))


@dataclass(frozen=True, eq=False)
class Smoothed:
    """What forward–backward gives for some consecutive rows."""

    posterior: Array
    """(rows, states): P(state | all rows)."""
    moves: Array
    """`moves[i, j]` is the expected number of steps from state j at one of these rows to i."""
    likelihood: Array
    """Of each row, given those before it."""
    belief: Array
    """For the row after the last, given the rows up to there."""


@dataclass(frozen=True, eq=False)
class StateModel(Model):
    """A model whose belief is the probability of each hidden state."""

    transition: Array = axes("next_regime", "regime")
    """`transition[i, j]` is P(next state i | state j)."""
    emission: Array = axes("cell", "regime")
    """`emission[g, j]` is P(cell g | state j)."""
    _: KW_ONLY
    weight: float = 1.0
    """The power of each row's likelihood in decoding. Below one if rows repeat their neighbours."""

    @property
    def propagator(self) -> Array:
        return self.transition

    @property
    def emissions(self) -> Densities:
        """The density of the values in each state."""
        return self.predictive(np.eye(self.n_states))

    @property
    def shares(self) -> Array:
        """Of each state, in the long run."""
        values, vectors = np.linalg.eig(self.transition)
        return normalise(np.abs(vectors[:, np.argmax(values.real)]))

    def predictive(self, beliefs: Array) -> Densities:
        return Predictive(cast(CellMap, self.cells), beliefs @ self.emission.T)

    def mean(self, beliefs: Array) -> Array:
        return beliefs @ self.emissions.mean

    def evidence(self, values: Array) -> Evidence:
        """Return the likelihood of each row in each state."""
        return self.cells.evidence(values, self.emission)

    def step(self, chunk: Chunk, belief: Array) -> Filtered:
        seen = self.evidence(chunk.values)
        beliefs, likelihood = self._forward(seen.table, chunk.starts, belief)
        return Filtered(self, chunk, seen.index, beliefs, likelihood, seen.log_volume)

    def forward_backward(
        self, table: Array, starts: Flags, belief: Array, ahead: Array | None = None
    ) -> Smoothed:
        """Smooth rows whose likelihoods are `table`. For `ahead`, see `kernels.backward`."""
        beliefs, likelihood = self._forward(table, starts, belief)
        moves = np.zeros_like(self.transition)
        ahead = np.zeros(self.n_states) if ahead is None else ahead
        kernels.backward(
            np.ascontiguousarray(self.transition), table, starts, beliefs, ahead, moves
        )
        return Smoothed(beliefs[:-1], moves * self.transition, likelihood, beliefs[-1].copy())

    def smooth(self, chunks: Reversible[Chunk]) -> Iterator[tuple[Chunk, Evidence, Smoothed]]:
        """Run exact forward–backward over a stream, with `weight`, and yield its chunks in order.

        The stream is read twice, backwards first, and one vector for each chunk is kept between.
        """
        latest: dict[str, Array] = {}
        checkpoints = []
        kept: deque[Evidence] = deque(maxlen=_KEPT_VALUES // (CHUNK_ROWS * self.n_states))
        for chunk in reversed(chunks):
            ahead = latest.setdefault(chunk.sequence, np.zeros(self.n_states))
            checkpoints.append(ahead.copy())
            kept.append(seen := self._weighed(chunk))
            self.forward_backward(seen.table, chunk.starts, self.initial, ahead)
        latest.clear()
        for chunk in chunks:
            seen = kept.pop() if kept else self._weighed(chunk)
            belief = latest.get(chunk.sequence, self.initial)
            smoothed = self.forward_backward(seen.table, chunk.starts, belief, checkpoints.pop())
            latest[chunk.sequence] = smoothed.belief
            yield chunk, seen, smoothed

    def posteriors(self, chunks: Reversible[Chunk]) -> Iterator[Array]:
        """Yield P(state | the whole stream) for each chunk's rows."""
        return (smoothed.posterior for _, _, smoothed in self.smooth(chunks))

    def reordered(self, order: NDArray[np.intp]) -> Self:
        """Return the same model, in which state `i` is this one's `order[i]`."""
        return replace(
            self,
            initial=self.initial[order],
            transition=self.transition[np.ix_(order, order)],
            emission=np.ascontiguousarray(self.emission[:, order]),
        )

    def sample(self, rows: int, rng: np.random.Generator) -> tuple[Array, NDArray[np.intp]]:
        """Draw a series, (rows, channels), and return it with its hidden states."""
        states, index = np.empty((2, rows), dtype=np.intp)
        thresholds = np.cumsum(self.transition.T, axis=1)[:, :-1]
        current = np.cumsum(self.initial)[:-1]
        for row, draw in enumerate(rng.random(rows)):
            states[row] = state = current.searchsorted(draw)
            current = thresholds[state]
        for state, shares in enumerate(self.emission.T):
            index[states == state] = rng.choice(len(shares), np.sum(states == state), p=shares)
        return self.cells.draw(index, rng), states

    def _weighed(self, chunk: Chunk) -> Evidence:
        seen = self.evidence(chunk.values)
        return seen if self.weight == 1 else replace(seen, table=seen.table**self.weight)

    def _forward(self, table: Array, starts: Flags, belief: Array) -> tuple[Array, Array]:
        beliefs, likelihood = np.empty((len(table) + 1, self.n_states)), np.empty(len(table))
        beliefs[0] = belief
        transition = np.ascontiguousarray(self.transition)
        kernels.forward(transition, table, self.initial, starts, beliefs, likelihood)
        return beliefs, likelihood


@dataclass(frozen=True, eq=False, kw_only=True)
class JointModel(StateModel):
    """The states of several channels, with what each channel does in each of them."""

    edges: Array = axes("channel", "edge")
    margins: Array = axes("channel", "interval", "regime")
    """Each channel's distribution in each state, over the intervals between its `edges`."""
    means: Array = axes("regime", "channel")
    traits: tuple[tuple[Trait, ...], ...]
    """What sets each state apart."""

    @property
    def shares(self) -> Array:
        """Of each state, among the rows that were learned from."""
        return self.initial

    def predictive(self, beliefs: Array) -> JointPredictive:
        return JointPredictive(self.edges, self.margins, self.means, beliefs)

    def reordered(self, order: NDArray[np.intp]) -> Self:
        return replace(
            super().reordered(order),
            margins=self.margins[:, :, order],
            means=self.means[order],
            traits=tuple(self.traits[state] for state in order),
        )
