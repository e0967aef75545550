"""The models that Baum–Welch starts from: spectral estimates from the counts, and clusters."""

from __future__ import annotations

import warnings
from functools import cache
from itertools import combinations

import numpy as np

from lifestream.core.arrays import Array
from lifestream.hmm.cells import CellMap
from lifestream.hmm.counts import Partition
from lifestream.hmm.kernels import Integers
from lifestream.hmm.model import StateModel
from lifestream.hmm.smoothing import cosines, normalise, pair_density
from lifestream.hmm.spectral import SpectralModel, numerical_rank
from lifestream.hmm.student import DEGREES, Student

_PAIR_ITERATIONS = 50
_SPECTRAL_DRAWS = 20
_CLUSTERED_ROWS = 2500
_SAME = 0.98


def pair_start(cells: Partition, pairs: Integers, lag: int, n_states: int, seed: int) -> StateModel:
    """Find the states that explain which cells occur `lag` rows apart.

    Cells of one lasting state lie together in the leading eigenvectors of the pairs. Their
    clusters start expectation–maximisation of the pairs as `O A Oᵀ`.
    """
    both = pairs + pairs.T + 1e-9
    totals = both.sum(axis=0)
    vectors = np.linalg.eigh(both / np.sqrt(np.outer(totals, totals)))[1][:, -n_states:]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300
    member = np.eye(n_states)[clusters(vectors, n_states, seed, totals)]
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


def clusters(points: Array, count: int, seed: int, weights: Array | None = None) -> Integers:
    """Return the k-means cluster of each of the points, (rows, directions)."""
    from sklearn.cluster import KMeans  # slow to import, and most commands do without

    step = len(points) // _CLUSTERED_ROWS + 1
    with warnings.catch_warnings(action="ignore"):  # of fewer distinct points than clusters
        means = KMeans(count, n_init=1, random_state=seed % 2**32)
        return means.fit(points[::step], sample_weight=weights).predict(points)


def merged(sums: Array, count: int, floor: float) -> Array:
    """Join the two states that lose the least Gaussian likelihood, until `count` are left.

    `sums` are their `moments`. Returns 0 or 1 for each (state, joined state).
    """
    width = sums.shape[2] - 1
    blank = Student(1.0, DEGREES[0], np.zeros((1, width)), np.empty((1, width, width)))
    pooled = blank.refitted(sums.sum(axis=0, keepdims=True), floor).scales[0]

    @cache
    def cost(group: tuple[int, ...]) -> float:
        joined = sums[list(group)].sum(axis=0, keepdims=True)
        rows, scale = joined[0, -1, 0], blank.refitted(joined, floor).scales[0]
        return float(rows * np.linalg.slogdet(scale + pooled / (rows + 1))[1])

    groups: list[tuple[int, ...]] = [(state,) for state in range(len(sums))]
    while len(groups) > count:
        pair = min(
            combinations(groups, 2), key=lambda two: cost(two[0] + two[1]) - sum(map(cost, two))
        )
        groups = [group for group in groups if group not in pair] + [pair[0] + pair[1]]
    return np.array([[state in group for group in groups] for state in range(len(sums))], float)


def distinct(starts: list[Array]) -> list[Array]:
    """Leave out each start, (rows, states), that groups the rows as an earlier one does."""
    kept: list[Array] = []
    for start in starts:
        tables = (start.T @ other for other in kept)
        if all(min(t.max(axis=0).sum(), t.max(axis=1).sum()) < _SAME * len(start) for t in tables):
            kept.append(start)
    return kept
