"""hmmlearn, fitted from several starts and used as a one-step forecaster."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.hmm.planted import Floats, beliefs


@dataclass(frozen=True)
class Peer:
    """The likeliest of hmmlearn's fits."""

    model: Any
    seconds: float
    """CPU time of all the starts."""

    @classmethod
    def fit(cls, series: Floats, states: int, peaks: int, starts: int) -> Peer:
        """Fit `GaussianHMM` if `peaks` is one, and otherwise `GMMHMM`."""
        from hmmlearn import hmm

        logging.getLogger("hmmlearn").setLevel(logging.ERROR)
        began, fits = time.process_time(), []
        for seed in range(starts):
            options = {"n_iter": 100, "random_state": seed, "implementation": "scaling"}
            if peaks == 1:
                model = hmm.GaussianHMM(states, **options)
            else:
                model = hmm.GMMHMM(states, n_mix=peaks, **options)
            try:
                fits.append((model.fit(series[:, None]).score(series[:, None]), seed, model))
            except ValueError:  # A state collapsed onto one value. The other starts stand.
                continue
        if not fits:
            raise ValueError("every start of hmmlearn failed")
        return cls(max(fits)[2], time.process_time() - began)

    @property
    def _peaks(self) -> tuple[Floats, Floats, Floats]:
        shape = (self.model.n_components, -1)
        weights = getattr(self.model, "weights_", np.ones(shape[0])).reshape(shape)
        return weights, self.model.means_.reshape(shape), self.model.covars_.reshape(shape) ** 0.5

    def densities(self, values: Floats) -> Floats:
        weights, means, spreads = self._peaks
        return (stats.norm.pdf(values[:, None, None], means, spreads) * weights).sum(axis=2)

    def beliefs(self, values: Floats) -> Floats:
        # hmmlearn's own start is all on the state of the first learning row.
        start = np.linalg.matrix_power(self.model.transmat_, 1024).mean(axis=0)
        return beliefs(start, self.model.transmat_, self.densities(values))

    def predict(self, values: Floats) -> Floats:
        weights, means, _ = self._peaks
        return self.beliefs(values) @ (weights * means).sum(axis=1)
