"""Prediction in held-out states of real tables. `tables` has the protocol and the peers."""

from __future__ import annotations

import numpy as np

from benchmarks.scores.tables import folds, load, plain, practitioner, score
from lifestream import LIFEClassifier, LIFERegressor

CASES = [
    "vowel",
    "emg_gestures",
    "landmine",
    "crc_microbiome",
    "fcon1000_age",
    "house_prices",
    "beijing_air",
    "parkinsons",
    "gas",
    "activity",
    "bbbc021_moa",
    "hillenbrand",
    "weight_lifting",
    "amazon_reviews",
    "icu_mortality",
    "electricity",
    "hpc_jobs",
    "seoul_temperature",
    "battery_capacity",
    "gas_turbine",
    "hotel_rates",
    "sc_mixology",
    "office_googlenet",
]


def ours(folder, name):
    data, scores = load(folder, name), []
    kind = LIFERegressor if data.metric == "r2" else LIFEClassifier
    for learning, held in folds(data):
        model = kind().fit(learning.X, learning.y, states=learning.states)
        scores += [score(model, state, learning, states=state.states) for state in held]
    return {"score": np.mean(scores)}


METHODS = {"plain": plain, "practitioner": practitioner, "lifestream": ours}
