"""Watching a model of electricity prices, whose labels or predictions are spoilt.

The user's model is a logistic regression of the first six months. lifestream learns from the next
twelve, as months, and checks each later day. Only alarms about a score or the predictions count,
since the columns themselves do drift. A fault lasts a week, and follows a harmless week.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lifestream import LIFE

FAULTS = {
    "inverted labels": ("class", lambda values: 1 - values),
    "inverted predictions": ("prediction", lambda values: 1 - values),
    "shuffled labels": ("class", lambda values: np.random.default_rng(0).permutation(values)),
    "shuffled predictions": ("prediction", lambda v: np.random.default_rng(0).permutation(v)),
}
CASES = [f"elec, {name}" for name in ("as it is", *FAULTS)]


def prices(folder):
    """The rows with the user's predictions: those to learn from, and the later ones."""
    frame = pd.read_parquet(folder / "series/elec.parquet")
    X, day = frame.drop(columns=["time", "class"]), np.arange(len(frame)) // 48
    model = make_pipeline(StandardScaler(), LogisticRegression())
    model.fit(X[day < 180], frame["class"][day < 180])
    frame = frame.assign(prediction=model.predict_proba(X)[:, 1], day=day)
    return frame[(day >= 180) & (day < 540)], frame[day >= 540], list(X)


def figures(folder, case):
    learning, later, columns = prices(folder)

    def arguments(rows, states):
        beside = {"times": rows["time"], "predictions": rows["prediction"]}
        return {"X": rows[columns], "y": rows["class"], "states": states, **beside}

    life = LIFE().fit(**arguments(learning, learning["day"] // 30))
    days = np.unique(later["day"])
    spoilt = days[(days - days[0]) // 7 % 2 == 1]
    if fault := FAULTS.get(case.removeprefix("elec, ")):
        rows, later = later["day"].isin(spoilt), later.copy()
        later.loc[rows, fault[0]] = fault[1](later.loc[rows, fault[0]].to_numpy())
    states = life.check(**arguments(later, later["day"])).states
    about_model = {"score", "column:predictions"}
    flagged = pd.Series({day: bool(about_model & {*states[str(day)].causes}) for day in days})
    if not fault:
        return {"false alarms, %": 100 * flagged.mean()}
    weeks = flagged[spoilt].groupby((spoilt - days[0]) // 7).any()
    return {"caught, %": 100 * flagged[spoilt].mean(), "events, %": 100 * weeks.mean()}
