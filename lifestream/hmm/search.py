"""The search for the likeliest model of each size, and for the regimes that last."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from math import comb

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Array
from lifestream.heldout.bounds import correlation_time
from lifestream.hmm.baum_welch import (
    FLOOR,
    CodedRows,
    climb,
    clustered_start,
    operator_starts,
    pair_start,
)
from lifestream.hmm.cells import MISSING, CellMap
from lifestream.hmm.counts import LAGS, Counts
from lifestream.hmm.kernels import count_pairs
from lifestream.hmm.model import StateModel
from lifestream.hmm.smoothing import normalise, smoother

MOST_REGIMES = 16
ROWS_PER_STATE = 10
_NARROWING = 0.6
"""The bandwidth suits a density in two dimensions, and an emission has only one."""
_SEARCH_ROWS = 60_000
_SEARCH_PARTS = 30
_PATIENCE = 4
"""The search ends after this many sizes in a row that fail."""
_LEAST_GAIN = 1.5
"""In nats for each cell. Fitting noise gains under one."""
_LEAST_LENGTH, _LEAST_INDEPENDENT = 8.0, 4.0
"""The least `Stays.length` and `Stays.independent` of regimes that last. Bands of a quick
autoregression fail the first, and those of a slow one the second."""
_FAR_APART = 110.0
"""From this `Stays.separation`, two states are regimes even if brief. Bands reach about 100."""
_MINOR_GAIN, _MINOR_INDEPENDENT = 0.1, 12.0
"""A regime that adds less than this share of the gain so far needs stays worth this much."""
_LEAST_PIECES = 6
"""A state of fewer stays is cut into this many, so that a trend does not pass for a step."""


@dataclass(frozen=True, eq=False)
class Search:
    """The counts of all the rows give the starts, which are improved and compared on a sample."""

    counts: Counts
    sample: CodedRows
    bandwidth: float
    seed: int
    lasting: bool
    """Whether to seek regimes that last, and not just the states that predict best."""

    @cached_property
    def kernel(self) -> Array:
        """Smooths the emissions."""
        size = len(self.counts.cells)
        return smoother(size, _NARROWING * self.bandwidth) if self.bandwidth else np.eye(size)

    @cached_property
    def rows(self) -> CodedRows:
        """Evenly spaced parts of the sample, on which starts are compared."""
        if len(self.sample) <= _SEARCH_ROWS:
            return self.sample
        place = np.arange(len(self.sample)) % (len(self.sample) // _SEARCH_PARTS)
        kept = place < _SEARCH_ROWS // _SEARCH_PARTS
        return CodedRows(self.sample.index[kept], (self.sample.starts | (place == 0))[kept])

    def best(self, n_states: int) -> StateModel:
        """Return the likeliest of the fits from each start."""
        if n_states == 1:
            emission = normalise(self.kernel @ self.counts.singles[:, None], FLOOR)
            return StateModel(self.counts.cells, np.ones(1), np.ones((1, 1)), emission)
        starts = self._starts(n_states)
        model = self._likeliest(starts)
        # Rows that repeat their neighbours must not each count as fresh evidence of a switch.
        if self.lasting and (memory := self._stays(model).memory) > 1.5:
            model = self._likeliest([replace(one, weight=memory**-0.5) for one in [model, *starts]])
        return model

    def finished(self, model: StateModel) -> StateModel:
        """Improve a model on the whole sample, and give each cell its share of all the rows."""
        model = climb(model, self.sample.expect, self.kernel, 20)[1]
        joint = model.emission * model.initial
        joint *= (self.kernel @ self.counts.singles / joint.sum(axis=1))[:, None]
        return replace(
            model, initial=normalise(joint.sum(axis=0)), emission=normalise(joint, FLOOR)
        )

    def regimes(self) -> StateModel:
        """Return the largest fit that is clearly likelier than the last, and whose states last."""
        kept = self.best(1)
        least = likeliest = self.rows.expect(kept).log_likelihood
        most = min(len(self.rows) // ROWS_PER_STATE, int(np.count_nonzero(self.counts.singles)))
        for n_states in range(2, min(MOST_REGIMES, most) + 1):
            model = self.best(n_states)
            # A weight below one would hide the brief crossings that give bands away.
            score, plain = climb(replace(model, weight=1.0), self.rows.expect, self.kernel, 5)
            gain, likeliest = score - likeliest, max(score, likeliest)
            if gain < _LEAST_GAIN * len(self.kernel):
                break
            minor = gain < _MINOR_GAIN * (likeliest - least)
            if _distinct(self._stays(plain), self._stays(model), n_states, minor):
                kept = model
            elif n_states >= max(kept.n_states, 4) + _PATIENCE:
                break
        return kept

    def _starts(self, n_states: int) -> list[StateModel]:
        cells, sampled = self.counts.cells, np.zeros_like(self.counts.pairs)
        # A store of very short files has pairs only across files, where the sample joins them.
        count_pairs(self.sample.index, self.sample.starts, 0, LAGS, sampled)
        starts = [
            pair_start(cells, pairs, lags[0], n_states, self.seed)
            for pairs, lags in zip(np.maximum(self.counts.pairs, sampled), LAGS, strict=True)
            if pairs.any()
        ]
        if isinstance(cells, CellMap) and not self.lasting:
            triples = self.counts.folds.sum(axis=0)
            draws = operator_starts(cells, triples, n_states, self.bandwidth, self.seed)
            starts += sorted(draws, key=lambda one: self.rows.expect(one).log_likelihood)[-1:]
            # In a cycle, it takes a cell's neighbours to tell its state.
            around = np.column_stack([np.roll(self.rows.index, by) for by in (-1, 0, 1)]).astype(
                float
            )
            starts.append(clustered_start(cells, self.rows, around, n_states, self.seed))
        return starts

    def _likeliest(self, starts: list[StateModel]) -> StateModel:
        short, long = (8, 20) if self.lasting else (30, 200)
        tried = [climb(start, self.rows.expect, self.kernel, short) for start in starts]
        return climb(max(tried, key=lambda pair: pair[0])[1], self.rows.expect, self.kernel, long)[
            1
        ]

    def _stays(self, model: StateModel) -> Stays:
        states = self.rows.smooth(model).posterior.argmax(axis=1)
        return Stays.of(self.rows, states, self.counts.cells.likeness)


def _distinct(plain: Stays, weighted: Stays, n_states: int, minor: bool) -> bool:
    """Say whether all the states occur, and each two of them either last or lie far apart."""
    if not len(plain.length) == len(weighted.length) == comb(n_states, 2):
        return False
    worth = _MINOR_INDEPENDENT if minor else _LEAST_INDEPENDENT
    lasts = (plain.length >= _LEAST_LENGTH) & (plain.independent >= worth)
    return bool(np.all(lasts | (weighted.separation >= _FAR_APART)))


@dataclass(frozen=True)
class Stays:
    """Figures of the stays in each state.

    Each two states are compared along the smooth function of the cells that best tells them apart.
    """

    memory: float
    """The most rows that are worth one independent row within a state."""
    length: Array
    """For each two states, the shorter mean stay, over the memory that adjacent rows imply."""
    independent: Array
    """For each two states, how many independent rows a stay is worth."""
    separation: Array
    """For each two states, their squared distance over the variance of their stays' means."""

    @classmethod
    def of(cls, rows: CodedRows, states: NDArray[np.intp], likeness: Array) -> Stays:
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
            implied = max((1 + correlation) / (1 - correlation), 1.0)
            memory = max(memory, correlation_time(residual[np.isin(states, pair)]))
            length.append(stays[pair].min() / implied)
            independent.append(within / (between + noise))
            separation.append(gap / (between + noise))
        return cls(float(memory), *map(np.array, (length, independent, separation)))
