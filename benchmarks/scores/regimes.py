"""How well the regimes of real series are recovered, beside hmmlearn and a Gaussian mixture.

The figure is the mean adjusted Rand index against the labelled regimes. All but `auto` are told
how many there are.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from sklearn.metrics import adjusted_rand_score

from benchmarks.hmm.channels import gaussian_hmm, mixture, ours, real

SERIES = {
    "emg": "EMG, each person",
    "activity_each": "Activity, each subject",
    "activity_all": "Activity, all subjects",
    "skab": "SKAB, each run",
    "weight_lifting": "Weight lifting, each person",
    "tennessee_eastman": "Tennessee Eastman, each run",
}
CASES = list(SERIES)


def figures(decode, folder, case, count=None):
    scores = [
        adjusted_rand_score(regimes, decode(X, lengths, count or len(set(regimes))))
        for X, regimes, lengths in dict(real(folder))[SERIES[case]]
    ]
    return {"agreement": np.mean(scores)}


METHODS = {
    "GaussianHMM": partial(figures, gaussian_hmm),
    "mixture": partial(figures, mixture),
    "lifestream": partial(figures, ours),
    "lifestream auto": partial(figures, ours, count="auto"),
}
