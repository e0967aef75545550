"""Whether decoded states are regimes, or only bands that a smooth series passes through."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from lifestream.hmm.cells import MISSING
from lifestream.hmm.checks.limits import correlation_time
from lifestream.hmm.chunks import Floats
from lifestream.hmm.regimes.pairs import CellSeries

_LEAST_PIECES = 6
"""A state of fewer stays is cut into this many, so that a trend does not pass for a step."""


@dataclass(frozen=True)
class Stays:
    """Figures of the stays in each state.

    Each two states are compared along the smooth function of the cells that best tells them apart.
    """

    memory: float
    """The most rows that are worth one independent row within a state."""
    length: Floats
    """For each two states, the shorter mean stay, over the memory that adjacent rows imply."""
    independent: Floats
    """For each two states, how many independent rows a stay is worth."""
    separation: Floats
    """For each two states, their squared distance over the variance of their stays' means."""

    @classmethod
    def of(cls, rows: CellSeries, states: NDArray[np.intp], likeness: Floats) -> Stays:
        """Describe the states that occur, given the cells' `likeness`."""
        known = rows.index != MISSING
        cells, runs = rows.index[known], np.cumsum(rows.starts)[known]
        _, states, totals = np.unique(states[known], return_inverse=True, return_counts=True)
        opens = np.append(True, (np.diff(states) != 0) | (np.diff(runs) != 0))
        age = np.arange(len(cells)) - np.flatnonzero(opens)[np.cumsum(opens) - 1]
        cuts = age % np.maximum(totals // _LEAST_PIECES, 1)[states] == 0
        pieces, owners = np.cumsum(cuts) - 1, states[cuts]
        sizes = np.bincount(pieces)
        shares = np.zeros((len(totals), len(likeness)))
        np.add.at(shares, (states, cells), 1 / totals[states])
        stays = totals / np.bincount(states[opens])
        memory, length, independent, separation = 1.0, [], [], []
        for pair in map(list, combinations(range(len(totals)), 2)):
            witness = likeness @ (shares[pair[0]] - shares[pair[1]])
            means = shares @ witness
            residual = np.where(np.isin(states, pair), witness[cells] - means[states], 0)
            gap = (means[pair[0]] - means[pair[1]]) ** 2 * totals[pair].sum()
            noise = 1e-9 * gap + 1e-300
            within = residual @ residual + noise
            between = np.sum((np.bincount(pieces, residual) ** 2 / sizes)[np.isin(owners, pair)])
            correlation = min((residual[1:] * residual[:-1])[~opens[1:]].sum() / within, 0.999)
            own = max((1 + correlation) / (1 - correlation), 1.0)
            memory = max(memory, correlation_time(residual[np.isin(states, pair)]))
            length.append(stays[pair].min() / own)
            independent.append(within / (between + noise))
            separation.append(gap / (between + noise))
        return cls(float(memory), *map(np.array, (length, independent, separation)))
