"""The paper's model: observable operators from one singular value decomposition."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.hmm import kernels
from lifestream.hmm.cells import MISSING, Alphabet, CellMap, Predictive
from lifestream.hmm.filtering import Filtered, Model
from lifestream.hmm.smoothing import features, normalise, pair_density, smoother
from lifestream.hmm.stream import Chunk

RANK_TOLERANCE = 1e-10
"""Relative to the largest singular value."""

_BACKGROUND = 0.01


@dataclass(frozen=True, eq=False)
class SpectralModel(Model):
    """P(cells g₁ … gₜ) = `final @ operators[gₜ] @ … @ operators[g₁] @ initial`.

    Estimated operators can predict negative densities. The filter clips them, and restarts from
    the latest value alone when more than 5% of the mass is negative.
    """

    cells: CellMap | Alphabet
    final: Array = axes("regime")
    operators: Array = axes("cell", "next_regime", "regime")
    marginal: Array = axes("cell")
    """The smoothed share of each cell, of which every prediction keeps a little."""

    @classmethod
    def learn(
        cls, cells: CellMap, counts: NDArray[Any], n_states: int, bandwidth: float
    ) -> SpectralModel:
        """Estimate the operators from counts of triples.

        Raises
        ------
        DataError
            If the density of pairs has a rank below `n_states`.
        """
        pairs = counts.sum(axis=0)
        n = pairs.sum()
        left, singular, right = np.linalg.svd(pair_density(pairs, bandwidth))
        if (rank := numerical_rank(singular)) < n_states:
            raise DataError(
                f"The series supports a spectral model of at most {rank} states, not {n_states}. "
                "Ask for fewer, or use the polished model."
            )
        weights, kernel = features(len(cells), bandwidth), smoother(len(cells), bandwidth)
        ahead = weights @ left[:, :n_states]
        behind = weights @ right[:n_states].T / singular[:n_states]
        final = behind.T @ pairs.sum(axis=0) / n
        initial = ahead.T @ pairs.sum(axis=1) / n
        unsmoothed = np.einsum("ai,abj->bij", ahead, counts / n @ behind, optimize=True)
        return cls(
            cells,
            initial / (final @ initial),
            final,
            np.tensordot(kernel, unsmoothed, axes=1),
            normalise(kernel @ pairs.sum(axis=0)),
        )

    @cached_property
    def propagator(self) -> Array:
        return self.operators.sum(axis=0)

    @cached_property
    def readout(self) -> Array:
        """(cells, states): times a belief, the next cell's probabilities before any repair."""
        return self.final @ self.operators

    @cached_property
    def _operators_and_missing(self) -> Array:
        return np.concatenate([self.operators, self.propagator[None]])

    def predictive(self, beliefs: Array) -> Predictive:
        # `normalise`, in place: this is most of the cost of the filter.
        shares = beliefs @ self.readout.T
        np.maximum(shares, 1e-300, out=shares)
        shares *= (1 - _BACKGROUND) / shares.sum(axis=1, keepdims=True)
        shares += _BACKGROUND * (self.marginal + 1 / len(self.cells)) / 2
        return Predictive(self.cells, shares)

    def step(self, chunk: Chunk, belief: Array) -> Filtered:
        index = self.cells.index(chunk.values)
        beliefs = np.empty((len(chunk) + 1, self.n_states))
        beliefs[0] = belief
        restarts = kernels.spectral_forward(
            self._operators_and_missing,
            self.readout,
            self.initial,
            self.final,
            index,
            chunk.starts,
            beliefs,
        )
        likelihood = self.predictive(beliefs[:-1]).probabilities[np.arange(len(chunk)), index]
        log_width = np.log(self.cells.widths)[index]
        log_density = np.where(index == MISSING, np.nan, np.log(likelihood) - log_width)
        return Filtered(self, chunk, beliefs, log_density, log_width, restarts)

    def emissions(self, contrast: Array) -> Array:
        """Return the emissions, (cells, states), as the operators' joint eigenvalues.

        The eigenvectors are those of the operators' sum weighted by `contrast`, which must take
        a different mean in each state. With noise the result need not be a distribution.
        """
        ratios = np.linalg.pinv(self.propagator) @ self.operators
        values, vectors = np.linalg.eig(np.tensordot(contrast, ratios, axes=1))
        basis = np.where(values.imag < 0, vectors.imag, vectors.real)
        return np.einsum("gii->gi", np.linalg.pinv(basis) @ ratios @ basis)


def numerical_rank(singular_values: Array) -> int:
    """Count the singular values that stand above rounding error."""
    return int(np.count_nonzero(singular_values > RANK_TOLERANCE * singular_values[0]))


def sampling_noise(folds: NDArray[Any], bandwidth: float) -> float:
    """Estimate the spectral norm of the error in the density of pairs, from the two folds."""
    one, other = folds.sum(axis=1)
    sizes = float(one.sum()), float(other.sum())
    if not min(sizes):
        # Gaps left a whole fold empty. Deal the pairs out at random instead.
        pairs = one + other
        one = np.random.default_rng(0).binomial(pairs, 0.5)
        other = pairs - one
        sizes = float(one.sum()), float(other.sum())
    difference = pair_density(one, bandwidth) - pair_density(other, bandwidth)
    return float(np.linalg.norm(difference, 2) * np.sqrt(sizes[0] * sizes[1]) / sum(sizes))
