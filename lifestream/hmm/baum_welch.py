"""Baum–Welch, on a sample in memory or on a whole stream, and the models that it starts from."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Reversible
from dataclasses import dataclass, replace

import numpy as np

from lifestream.core.arrays import Array
from lifestream.hmm import kernels
from lifestream.hmm.cells import CellMap, Cells, rows_of
from lifestream.hmm.counts import Partition
from lifestream.hmm.kernels import Integers
from lifestream.hmm.model import Smoothed, StateModel
from lifestream.hmm.smoothing import cosines, normalise, pair_density
from lifestream.hmm.spectral import SpectralModel, numerical_rank
from lifestream.hmm.stream import Chunk, Flags

FLOOR = 1e-4
"""The uniform share of each distribution, so that no stream has a likelihood of zero."""
_TOLERANCE = 0.1
"""The gain in log-likelihood at which a climb stops."""
_PAIR_ITERATIONS = 100
_SPECTRAL_DRAWS = 20
_CLUSTERED_ROWS = 5000


@dataclass(frozen=True, eq=False)
class Expectations:
    """Expected counts under a model. Those of separate streams add."""

    log_likelihood: float
    moves: Array
    """(next state, state)."""
    emitted: Array
    """(cell, state)."""

    @classmethod
    def of(cls, model: StateModel, index: Cells, smoothed: Smoothed) -> Expectations:
        emitted = np.zeros(model.emission.shape)
        kernels.add_by_cell(index, smoothed.posterior, emitted)
        return cls(float(np.log(smoothed.likelihood).sum()), smoothed.moves, emitted)

    def __add__(self, other: Expectations) -> Expectations:
        return Expectations(
            self.log_likelihood + other.log_likelihood,
            self.moves + other.moves,
            self.emitted + other.emitted,
        )


Expect = Callable[[StateModel], Expectations]


def stream_expectations(model: StateModel, chunks: Reversible[Chunk]) -> Expectations:
    """Return the expected counts over a whole stream, in bounded memory."""
    parts = (Expectations.of(model, seen.index, rows) for _, seen, rows in model.smooth(chunks))
    return sum(parts, next(parts))


@dataclass(frozen=True, eq=False)
class CodedRows:
    """Rows in memory, as their cells."""

    index: Cells
    starts: Flags

    def __len__(self) -> int:
        return len(self.index)

    def smooth(self, model: StateModel) -> Smoothed:
        table = rows_of(model.emission**model.weight, self.index)
        return model.forward_backward(table, self.starts, model.initial)

    def expect(self, model: StateModel) -> Expectations:
        return Expectations.of(model, self.index, self.smooth(model))


def climb(
    start: StateModel, expect: Expect, kernel: Array, passes: int
) -> tuple[float, StateModel]:
    """Return the last log-likelihood and the model, after up to `passes` of Baum–Welch.

    The emissions are smoothed by `kernel`. One row's worth of the start is added, so that a state
    which these rows lack keeps its transitions and emissions.
    """
    model, last = start, -np.inf
    for _ in range(passes):
        expected = expect(model)
        model = replace(
            model,
            initial=normalise(expected.emitted.sum(axis=0) + 1),
            transition=normalise(expected.moves + model.transition, FLOOR / 10),
            emission=normalise(kernel @ expected.emitted + start.emission, FLOOR),
        )
        if abs(expected.log_likelihood - last) < _TOLERANCE:
            break
        last = expected.log_likelihood
    return expected.log_likelihood, model


def pair_start(cells: Partition, pairs: Integers, lag: int, n_states: int, seed: int) -> StateModel:
    """Find the states that explain which cells occur `lag` rows apart.

    Cells of one lasting state lie together in the leading eigenvectors of the pairs. Their
    clusters start expectation–maximisation of the pairs as `O A Oᵀ`.
    """
    both = pairs + pairs.T + 1e-9
    totals = both.sum(axis=0)
    vectors = np.linalg.eigh(both / np.sqrt(np.outer(totals, totals)))[1][:, -n_states:]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300
    member = np.eye(n_states)[_clusters(vectors, n_states, seed, totals)]
    emission = normalise(totals[:, None] * (member + 0.1 / n_states))
    joint = np.eye(n_states) + 0.1 / n_states
    for _ in range(_PAIR_ITERATIONS):
        ratio = both / (emission @ joint @ emission.T) @ emission
        emission, joint = (
            normalise(emission * (ratio @ joint), 1e-6),
            joint * (emission.T @ ratio),
        )
    leaving = 0.1 / lag
    transition = (1 - leaving) * np.eye(n_states) + leaving / n_states
    return StateModel(cells, np.full(n_states, 1 / n_states), transition, emission)


def operator_starts(
    cells: CellMap, triples: Integers, n_states: int, bandwidth: float, seed: int
) -> list[StateModel]:
    """Recover states from the observable operators, under several random contrasts."""
    pairs, rng = triples.sum(axis=0), np.random.default_rng(seed)
    left, singular, _ = np.linalg.svd(pair_density(pairs, bandwidth))
    if numerical_rank(singular) < n_states:
        return []
    spectral = SpectralModel.learn(cells, triples, n_states, bandwidth)
    # Contrasts within the span of the emissions tell the states apart with the least noise.
    span = cosines(len(cells)) @ left[:, :n_states]
    starts = []
    for _ in range(_SPECTRAL_DRAWS):
        emission = normalise(spectral.emissions(span @ rng.standard_normal(n_states)), 0.02)
        inverse = np.linalg.pinv(emission)
        transition = normalise(inverse @ pairs @ inverse.T, 0.05)
        starts.append(StateModel(cells, normalise(np.ones(n_states)), transition, emission))
    return starts


def clustered_start(
    cells: Partition, rows: CodedRows, points: Array, n_states: int, seed: int
) -> StateModel:
    """Take the k-means clusters of `points`, one for each of the rows, as the states."""
    labels = _clusters(points, n_states, seed)
    moves, emitted = np.zeros((n_states, n_states)), np.zeros((len(cells), n_states))
    np.add.at(moves, (labels[1:], labels[:-1]), ~rows.starts[1:])
    kernels.add_by_cell(rows.index, np.eye(n_states)[labels], emitted)
    return StateModel(
        cells, normalise(moves.sum(axis=0) + 1), normalise(moves, 0.05), normalise(emitted, 0.02)
    )


def _clusters(points: Array, count: int, seed: int, weights: Array | None = None) -> Integers:
    from sklearn.cluster import KMeans  # slow to import, and most commands do without

    step = len(points) // _CLUSTERED_ROWS + 1
    with warnings.catch_warnings(action="ignore"):  # of fewer distinct points than clusters
        clusters = KMeans(count, n_init=2, random_state=seed % 2**32)
        return clusters.fit(points[::step], sample_weight=weights).predict(points)
