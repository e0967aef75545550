"""Matching a new model's regimes with an earlier model's, so that they keep their names."""

from __future__ import annotations

from collections.abc import Reversible

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from lifestream.hmm.chunks import Chunk
from lifestream.hmm.explicit import StateModel

_LEAST_OVERLAP = 0.2
"""Of the rows that either model gives to a pair of regimes, the share that both do."""


def follow(earlier: StateModel, later: StateModel, rows: Reversible[Chunk]) -> NDArray[np.intp]:
    """Return, for each of the later regimes, the earlier one that it continues, or -1.

    Both models decode the rows, so their cells need not agree. The earlier model has to give a
    regime that it never saw some name, so pairs are also weighed by how well it predicts the rows.
    """
    shared = np.zeros((later.n_states, earlier.n_states))
    for (new, after), (old, before) in zip(later.smooth(rows), earlier.smooth(rows), strict=True):
        expected = np.minimum(old.likelihood / new.likelihood, 1)
        shared += after.T * np.where(new.known, expected, 0) @ before
    overlap = shared / (shared.sum(axis=0) + shared.sum(axis=1)[:, None] - shared + 1e-300)
    places = np.full(later.n_states, -1, dtype=np.intp)
    for state, place in zip(*linear_sum_assignment(overlap, maximize=True), strict=True):
        if overlap[state, place] >= _LEAST_OVERLAP:
            places[state] = place
    return places
