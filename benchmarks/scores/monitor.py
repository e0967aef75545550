"""Watching real streams, beside a PCA chart.

A method learns from fault-free windows, is frozen, and judges later ones. The figures count the
harmless windows that it flags, and the faulty ones.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from benchmarks.monitor.streams import (
    ONSET,
    judge,
    learn,
    plant_windows,
    skab_runs,
    subject_folds,
    with_gain,
)


def by_day(folder, name, learn_before):
    """The whole days of a series: those to learn from, and the later harmless and faulty ones."""
    frame = pd.read_parquet(folder / f"series/{name}.parquet")
    channels = frame.columns.drop(["time", "fault", "part"], errors="ignore")
    days = dict(list(frame.groupby(frame["time"].dt.floor("D"))))
    usual = np.median([len(day) for day in days.values()])
    learning, harmless, faulty = [], [], []
    for date, day in days.items():
        early, failed = date < pd.Timestamp(learn_before), day["fault"].any()
        if len(day) >= usual and not (early and failed):
            (learning if early else faulty if failed else harmless).append(day[channels])
    return [(learning, harmless, faulty)]


def engines(folder):
    """Windows of 20 cycles. At least 120 cycles left is harmless, and 40 to 79 is a fault."""
    frame = pd.read_parquet(folder / "series/cmapss.parquet").query("cycle > 20")
    learning, harmless, faulty = [], [], []
    for (unit, stage), window in frame.groupby(["unit", frame["rul"] // 20]):
        rows = window.drop(columns=["unit", "cycle", "rul"])
        if len(rows) == 20 and stage >= 6:
            (learning if unit <= 50 else harmless).append(rows)
        elif len(rows) == 20 and unit > 50 and stage in (2, 3):
            faulty.append(rows)
    return [(learning, harmless, faulty)]


def subjects(folder):
    return [(old, new, list(map(with_gain, new))) for old, new, _ in subject_folds(folder)]


TRIALS = {
    "batadal": partial(by_day, name="batadal", learn_before="2016"),
    "machine_temperature": partial(by_day, name="machine_temperature", learn_before="2014-01-10"),
    "taxi": partial(by_day, name="taxi", learn_before="2014-10-01"),
    "cmapss": engines,
    "tennessee_eastman": lambda folder: [plant_windows(folder, ONSET)],
    "skab": lambda folder: [skab_runs(folder)],
    "activity": subjects,
}
CASES = list(TRIALS)


def figures(flag, folder, case):
    alarms, caught = [], []
    for learning, harmless, faulty in TRIALS[case](folder):
        flagged = list(flag(learning, harmless + faulty))
        alarms += flagged[: len(harmless)]
        caught += flagged[len(harmless) :]
    return {"false alarms, %": 100 * np.mean(alarms), "caught, %": 100 * np.mean(caught)}


def pca_chart(learning, windows):
    """A window's mean T² and residual, against the learning windows' 99.5th percentiles."""
    scaler = StandardScaler().fit(pd.concat(learning))
    axes = PCA(0.9, svd_solver="full").fit(scaler.transform(pd.concat(learning)))

    def statistics(window):
        rows = scaler.transform(window)
        scores = axes.transform(rows)
        residuals = np.round(rows - axes.inverse_transform(scores), 9)
        return np.mean(scores**2 @ (1 / axes.explained_variance_)), np.mean(residuals**2)

    limits = np.percentile(list(map(statistics, learning)), 99.5, axis=0)
    return [np.any(statistics(window) > limits) for window in windows]


def ours(learning, windows):
    return [state.flagged for state in judge(learn(learning), windows)]


METHODS = {"PCA chart": partial(figures, pca_chart), "lifestream": partial(figures, ours)}
