"""Prediction in held-out states of real tables. `tables` has the protocol and the peers."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np
from sklearn.feature_selection import f_classif, f_regression

from benchmarks.scores.tables import folds, load, plain, practitioner, score
from lifestream import LIFEClassifier, LIFERegressor

RUN, BATCHES = 16, 200
"""The length of a batch of consecutive rows, and how many of those a table gets."""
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
    """The score; and for each held-out state, what `state_figures` gives, averaged."""
    data, figures, rng = load(folder, name), defaultdict(list), np.random.default_rng(0)
    kind = LIFERegressor if data.metric == "r2" else LIFEClassifier
    draws = -(-BATCHES // len(np.unique(data.states)))
    for learning, held in folds(data):
        model = kind().fit(learning.X, learning.y, states=learning.states)
        for state in held:
            for figure, value in state_figures(model, state, learning, draws, rng):
                figures[figure].append(value)
    means = {figure: np.mean(values) for figure, values in figures.items()}
    if "log loss" in means:
        means["log loss, % of row by row"] = 100 * means.pop("log loss") / means.pop("alone")
    return means


def state_figures(model, state, learning, draws, rng):
    """Pairs of a figure's name and its value in one state, in points."""
    X, y, states = state.X, state.y, state.states
    yield "score", (real := score(model, state, learning, states=states))
    yield "row by row", score(model, state, learning)
    if state.metric == model.expected_.metric.removeprefix("roc_"):
        (estimate,) = model.estimate_scores(X, states).values()
        yield "error of the estimated score", abs(100 * estimate - real)
    if state.metric == "r2":
        low, high = model.predict_interval(X, states).T
        yield "covered at 90%", 100 * np.mean((low <= y) & (y <= high))
    else:
        truth = y[:, None] == model.classes_
        yield "covered at 90%", 100 * np.mean((model.predict_set(X, states) & truth).any(axis=1))
        for figure, given in ("log loss", states), ("alone", None):
            chances = np.sum(model.predict_proba(X, given) * truth, axis=1)
            yield figure, -np.mean(np.log(chances.clip(1e-15)))
    for kind, rows in batches(state, learning, draws, rng):
        batch = replace(state[rows], metric=state.metric.replace("auc", "accuracy"))
        gain = score(model, batch, learning, states=batch.states) - score(model, batch, learning)
        yield f"gain over row by row, {kind}", gain


def batches(state, learning, draws, rng):
    """Parts of a state: runs of rows, and the top third in the column that predicts best."""
    rows = len(state.y)
    for start in rng.permutation(max(rows - RUN, 0))[:draws]:
        yield f"{RUN} consecutive rows", slice(start, start + RUN)
    test = f_regression if state.metric == "r2" else f_classif
    column = np.nanargmax(test(learning.X, learning.y)[0])
    yield "the top third", np.argsort(state.X[:, column], stable=True)[-max(rows // 3, 1) :]


METHODS = {"plain": plain, "practitioner": practitioner, "lifestream": ours}
