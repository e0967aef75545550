"""Finding regimes that last, and how many there are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import comb
from typing import Any, Literal

import numpy as np

from lifestream.hmm.chunks import Floats
from lifestream.hmm.polish import FLOOR
from lifestream.hmm.regimes.chain import Chain
from lifestream.hmm.regimes.pairs import LAGS, CellSeries, Pairs
from lifestream.hmm.regimes.stays import Stays
from lifestream.hmm.smoothing import normalise

MOST_REGIMES = 16
CANDIDATES = (2, 4, 8, 16, 32)
"""The sizes that validation tries."""
ROWS_PER_STATE = 10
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


def find_regimes(
    pairs: Pairs[Any],
    sample: CellSeries,
    kernel: Floats,
    n_states: int | Literal["auto", "validate"],
    seed: int,
) -> Chain:
    """Fit a chain of cells.

    Parameters
    ----------
    pairs
        The statistic of all the rows, which gives the starts and each cell's share.
    sample
        Stretches of the rows, on which the starts are improved and compared.
    kernel
        Smooths the emissions.
    n_states, seed
        As in `Settings`.
    """
    search = _Search.of(pairs, sample, kernel, seed)
    if n_states == "auto":
        chain = search.lasting()
    else:
        chain = search.best(search.validated() if n_states == "validate" else n_states)
    chain = chain.climbed(sample, kernel, 20)[1]
    # The sample tells which states a cell belongs to, and all the rows how often it occurs.
    joint = chain.emission * chain.initial
    joint *= (kernel @ pairs.singles / joint.sum(axis=1))[:, None]
    return replace(chain, initial=normalise(joint.sum(axis=0)), emission=normalise(joint, FLOOR))


@dataclass(frozen=True, eq=False)
class _Search:
    pairs: Pairs[Any]
    rows: CellSeries
    kernel: Floats
    seed: int

    @classmethod
    def of(cls, pairs: Pairs[Any], sample: CellSeries, kernel: Floats, seed: int) -> _Search:
        # A store of very short files has pairs only across files, where the sample joins them.
        own = Pairs.of(pairs.cells, sample)
        pairs = replace(pairs, counts=np.maximum(pairs.counts, own.counts))
        if len(sample) > _SEARCH_ROWS:
            place = np.arange(len(sample)) % (len(sample) // _SEARCH_PARTS)
            sample = CellSeries(sample.index, sample.starts | (place == 0))
            sample = sample[place < _SEARCH_ROWS // _SEARCH_PARTS]
        return cls(pairs, sample, kernel, seed)

    @property
    def most(self) -> int:
        return min(len(self.rows) // ROWS_PER_STATE, int(np.count_nonzero(self.pairs.singles)))

    def best(self, n_states: int) -> Chain:
        """Return the likeliest of the fits that start from each scale of time."""
        if n_states == 1:
            return Chain(np.ones(1), np.ones((1, 1)), normalise(self.pairs.singles[:, None], FLOOR))
        starts = [
            Chain.from_pairs(counts, lags[0], n_states, self.seed)
            for counts, lags in zip(self.pairs.counts, LAGS, strict=True)
            if counts.any()
        ]
        chain = self._likeliest(starts)
        # Rows that repeat their neighbours must not each count as fresh evidence of a switch.
        if (memory := self._stays(chain).memory) > 1.5:
            chain = self._likeliest([replace(c, weight=memory**-0.5) for c in [chain, *starts]])
        return chain

    def lasting(self) -> Chain:
        """Return the largest fit that is clearly likelier than the last, and whose states last."""
        kept = self.best(1)
        least = likeliest = kept.expect(self.rows)[0]
        for n_states in range(2, min(MOST_REGIMES, self.most) + 1):
            chain = self.best(n_states)
            # A weight below one would hide the brief crossings that give bands away.
            score, plain = replace(chain, weight=1.0).climbed(self.rows, self.kernel, 5)
            gain, likeliest = score - likeliest, max(score, likeliest)
            if gain < _LEAST_GAIN * len(self.kernel):
                break
            minor = gain < _MINOR_GAIN * (likeliest - least)
            if _distinct(self._stays(plain), self._stays(chain), n_states, minor):
                kept = chain
            elif n_states >= max(kept.n_states, 4) + _PATIENCE:
                break
        return kept

    def validated(self) -> int:
        """Return the size that best predicts the last fifth of the rows from the others."""
        cut = len(self.rows) * 4 // 5
        learning, held_out = self.rows[:cut], self.rows[cut:]
        search = replace(self, pairs=Pairs.of(self.pairs.cells, learning), rows=learning)
        sizes = [size for size in CANDIDATES if size <= search.most] or [1]
        return max(sizes, key=lambda m: replace(search.best(m), weight=1.0).expect(held_out)[0])

    def _likeliest(self, starts: list[Chain]) -> Chain:
        tried = [start.climbed(self.rows, self.kernel, 8) for start in starts]
        return max(tried, key=lambda found: found[0])[1].climbed(self.rows, self.kernel, 20)[1]

    def _stays(self, chain: Chain) -> Stays:
        states = chain.expect(self.rows)[1].argmax(axis=1)
        return Stays.of(self.rows, states, self.pairs.cells.likeness)


def _distinct(plain: Stays, weighted: Stays, n_states: int, minor: bool) -> bool:
    """Say whether all the states occur, and each two of them either last or lie far apart."""
    if not len(plain.length) == len(weighted.length) == comb(n_states, 2):
        return False
    worth = _MINOR_INDEPENDENT if minor else _LEAST_INDEPENDENT
    lasts = (plain.length >= _LEAST_LENGTH) & (plain.independent >= worth)
    return bool(np.all(lasts | (weighted.separation >= _FAR_APART)))
