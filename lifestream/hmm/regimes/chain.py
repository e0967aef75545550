"""Baum–Welch on a sample of cells, from a spectral start on the counts of pairs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lifestream.hmm import kernels
from lifestream.hmm.chunks import Floats
from lifestream.hmm.polish import FLOOR
from lifestream.hmm.regimes.pairs import CellSeries
from lifestream.hmm.smoothing import normalise
from lifestream.hmm.triples import Counts

_PAIR_ITERATIONS = 100
_TOLERANCE = 0.3
"""The gain in log-likelihood at which a climb stops."""


@dataclass(frozen=True, eq=False)
class Chain:
    """The parameters of a hidden Markov model of cells. See `StateModel`."""

    initial: Floats
    transition: Floats
    emission: Floats
    weight: float = 1.0

    @classmethod
    def from_pairs(cls, pairs: Counts, lag: int, n_states: int, seed: int) -> Chain:
        """Find the states that explain which cells occur `lag` rows apart.

        Cells of one lasting state lie together in the leading eigenvectors of the pairs. Their
        clusters start expectation–maximisation of the pairs as `O A Oᵀ`.
        """
        from sklearn.cluster import KMeans  # slow to import, and most commands do without

        both = pairs + pairs.T + 1e-9
        totals = both.sum(axis=0)
        vectors = np.linalg.eigh(both / np.sqrt(np.outer(totals, totals)))[1][:, -n_states:]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300
        clusters = KMeans(n_states, n_init=2, random_state=seed % 2**32)
        member = np.eye(n_states)[clusters.fit_predict(vectors, sample_weight=totals)]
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
        return cls(np.full(n_states, 1 / n_states), transition, emission)

    @property
    def n_states(self) -> int:
        return len(self.initial)

    def expect(self, rows: CellSeries) -> tuple[float, Floats, Floats, Floats]:
        """Return the weighted log-likelihood, the posterior, and the expected moves and cells."""
        m = self.n_states
        evidence = np.vstack([self.emission**self.weight, np.ones(m)])
        posterior, moves, emitted = np.empty((len(rows), m)), np.zeros((m, m)), 0 * evidence
        score = kernels.expected_counts(
            self.transition,
            evidence,
            self.initial,
            rows.index,
            rows.starts,
            posterior,
            moves,
            emitted,
        )
        return score, posterior, moves, emitted[:-1]

    def climbed(self, rows: CellSeries, kernel: Floats, iterations: int) -> tuple[float, Chain]:
        """Return the chain after Baum–Welch, with its last log-likelihood.

        The emissions are smoothed by `kernel`. One row's worth of the earlier ones is added, so
        that a state which these rows lack keeps its own.
        """
        chain, last = self, -np.inf
        for _ in range(iterations):
            score, _, moves, emitted = chain.expect(rows)
            chain = Chain(
                normalise(emitted.sum(axis=0) + 1),
                normalise(moves + chain.transition, FLOOR / 10),
                normalise(kernel @ emitted + self.emission, FLOOR),
                self.weight,
            )
            if abs(score - last) < _TOLERANCE:
                break
            last = score
        return score, chain
