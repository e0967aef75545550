"""Expectation–maximisation: on the counts of triples, and optionally on the stream itself."""

from __future__ import annotations

from collections.abc import Reversible
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from lifestream.hmm import kernels
from lifestream.hmm.cells import CellMap
from lifestream.hmm.chunks import Chunk, Floats
from lifestream.hmm.explicit import ExplicitModel, StateModel, stationary
from lifestream.hmm.smoothing import cosines, normalise, pair_density, smoother
from lifestream.hmm.spectral import SpectralModel, numerical_rank

States = TypeVar("States", bound=StateModel)

ITERATIONS = 200
RANDOM_STARTS = 3
SPECTRAL_DRAWS = 20
FLOOR = 1e-4
"""The uniform share of each distribution, so that no stream has a likelihood of zero."""
_NARROWING = 0.6
"""The bandwidth suits a density in two dimensions, and an emission has only one."""


@dataclass(frozen=True, eq=False)
class Expectations:
    """Expected counts under a model. Those of separate streams add."""

    initial: Floats
    transition: Floats
    emission: Floats

    def __add__(self, other: Expectations) -> Expectations:
        return Expectations(
            self.initial + other.initial,
            self.transition + other.transition,
            self.emission + other.emission,
        )

    def maximise(self, model: States, kernel: Floats, floor: float = FLOOR) -> States:
        """Return the model as these counts suggest it, its emissions smoothed by `kernel`."""
        return replace(
            model,
            initial=normalise(self.initial),
            transition=normalise(self.transition, floor),
            emission=normalise(kernel @ self.emission, floor),
        )


class ObservedTriples:
    """The triples that occurred, each as a sequence of three rows weighted by its count."""

    def __init__(self, counts: NDArray[Any]) -> None:
        by_pair = counts.reshape(len(counts), -1).T
        pair, last = np.nonzero(by_pair)
        self._offsets = np.searchsorted(pair, np.arange(len(by_pair) + 1)).astype(np.int64)
        self._last = last.astype(np.uint8)
        self._counts = by_pair[pair, last].astype(np.float64)

    def _evaluate(self, model: ExplicitModel) -> tuple[Floats, Floats]:
        emission, transition = model.emission, model.transition
        factors = np.array(
            [emission @ transition, emission, emission * model.initial @ transition.T]
        )
        gradients, likelihood = np.zeros_like(factors), np.empty_like(self._counts)
        kernels.triple_gradients(
            self._offsets, self._last, self._counts, factors, gradients, likelihood
        )
        return gradients, likelihood

    def log_likelihood(self, model: ExplicitModel) -> float:
        """Return the mean log-probability of a triple."""
        return float(self._counts @ np.log(self._evaluate(model)[1]) / self._counts.sum())

    def expectations(self, model: ExplicitModel) -> Expectations:
        """Return expected counts, each being a parameter times the gradient in it."""
        (last, middle, first), _ = self._evaluate(model)
        emission, transition = model.emission, model.transition
        opening = emission * model.initial
        emitted_first = opening * (first @ transition)
        return Expectations(
            emitted_first.sum(axis=0),
            transition * (emission.T @ last + first.T @ opening),
            emitted_first + emission * (middle + last @ transition.T),
        )


def emission_kernel(cells: CellMap, bandwidth: float) -> Floats:
    """Return the smoother of the emissions, given the bandwidth chosen for pairs."""
    return smoother(len(cells), _NARROWING * bandwidth)


def polish(
    cells: CellMap, counts: NDArray[Any], n_states: int, bandwidth: float, rng: np.random.Generator
) -> ExplicitModel:
    """Fit an explicit model to counts of triples, from a spectral start and some random ones."""
    observed, kernel = ObservedTriples(counts), emission_kernel(cells, bandwidth)
    starts = []
    if draws := _spectral_starts(cells, counts, n_states, bandwidth, rng):
        starts.append(max(draws, key=observed.log_likelihood))
    starts += _random_starts(cells, counts, n_states, bandwidth, rng)

    def climb(start: ExplicitModel) -> ExplicitModel:
        uniform = np.full(n_states, 1 / n_states)
        model = ExplicitModel(cells, uniform, start.transition, start.emission)
        for _ in range(ITERATIONS if n_states > 1 else 1):
            model = observed.expectations(model).maximise(model, kernel)
        return model

    return max(map(climb, starts), key=observed.log_likelihood).ordered()


def _spectral_starts(
    cells: CellMap, counts: NDArray[Any], n_states: int, bandwidth: float, rng: np.random.Generator
) -> list[ExplicitModel]:
    pairs = counts.sum(axis=0)
    left, singular, _ = np.linalg.svd(pair_density(pairs, bandwidth))
    if numerical_rank(singular) < n_states:
        return []
    spectral = SpectralModel.learn(cells, counts, n_states, bandwidth)
    # Contrasts within the span of the emissions tell the states apart with the least noise.
    span = cosines(len(cells)) @ left[:, :n_states]
    starts = []
    for _ in range(SPECTRAL_DRAWS):
        emission = normalise(spectral.emissions(span @ rng.standard_normal(n_states)), 0.02)
        inverse = np.linalg.pinv(emission)
        transition = normalise(inverse @ pairs @ inverse.T, 0.05)
        starts.append(ExplicitModel(cells, stationary(transition), transition, emission))
    return starts


def _random_starts(
    cells: CellMap, counts: NDArray[Any], n_states: int, bandwidth: float, rng: np.random.Generator
) -> list[ExplicitModel]:
    kernel = smoother(len(cells), bandwidth)
    marginal = normalise(kernel @ counts.sum(axis=(0, 1)))
    starts = []
    for _ in range(RANDOM_STARTS):
        bumps = kernel @ rng.exponential(size=(len(cells), n_states))
        transition = normalise(np.eye(n_states) + rng.uniform(0, 2 / n_states, (n_states,) * 2))
        emission = normalise(marginal[:, None] * bumps, 0.02)
        starts.append(ExplicitModel(cells, stationary(transition), transition, emission))
    return starts


def stream_expectations(model: StateModel, chunks: Reversible[Chunk]) -> Expectations:
    """Return Baum–Welch's expected counts over a whole stream, in bounded memory."""
    m = model.n_states
    occupancy, moves, emitted = np.zeros(m), np.zeros((m, m)), np.zeros((len(model.cells), m))
    latest: dict[str, Floats] = {}
    for filtered, updated, posterior in model.sweep(chunks):
        chunk, known = filtered.chunk, filtered.known
        before = np.vstack([latest.get(chunk.sequence, np.zeros(m)), updated])
        latest[chunk.sequence] = before[-1].copy()
        gain = posterior / np.maximum(filtered.beliefs[:-1], 1e-300)
        gain[chunk.starts] = 0
        moves += gain.T @ before[:-1]
        occupancy += posterior.sum(axis=0)
        for state, weights in enumerate(posterior[known].T):
            emitted[:, state] += np.bincount(filtered.index[known], weights, len(emitted))
    return Expectations(occupancy, model.transition * moves, emitted)


def retime(model: ExplicitModel, sample: Reversible[Chunk]) -> ExplicitModel:
    """Re-estimate the transitions by one pass over some rows.

    Three rows cannot tell a rare switch from an overlap of the emissions, so polishing makes slow
    regimes last up to ten times too long. A state that the sample lacks keeps its transitions.
    """
    moves = stream_expectations(model, sample).transition + model.transition
    return replace(model, transition=normalise(moves, FLOOR))
