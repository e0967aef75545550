"""Watching real streams, beside a PCA chart and Evidently.

A method learns from fault-free windows, is frozen, and judges later ones in order. The figures
count the harmless windows that it flags, the faulty ones, and the events that it flags at all.
Evidently pins an old plotly, so it runs in the Python that EVIDENTLY_PYTHON names, if any.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from benchmarks.scores import spoilt
from benchmarks.scores.windows import TRIALS
from lifestream import LIFE

CASES = [*TRIALS, *spoilt.CASES]


def figures(flag, folder, case):
    if case in spoilt.CASES:
        return spoilt.figures(folder, case) if flag is ours else {}
    alarms, caught, events = [], [], {}
    for trial, (learning, later) in enumerate(TRIALS[case](folder)):
        for window, flagged in zip(later, flag(learning, later), strict=True):
            if window.fault == 0:
                alarms.append(flagged)
            elif window.fault is not None:
                caught.append(flagged)
                events[trial, window.fault] = flagged or events.get((trial, window.fault), False)
    counted = {"false alarms": alarms, "caught": caught, "events": list(events.values())}
    return {f"{name}, %": 100 * np.mean(flags) for name, flags in counted.items() if flags}


def pca_chart(learning, later):
    """A window's mean T² and residual, against the learning windows' 99.5th percentiles."""
    learning, later = less_first_window(learning), less_first_window(later)
    scaler = StandardScaler().fit(pd.concat(learning))
    axes = PCA(0.9, svd_solver="full").fit(scaler.transform(pd.concat(learning)))

    def statistics(window):
        rows = scaler.transform(window)
        scores = axes.transform(rows)
        residuals = np.round(rows - axes.inverse_transform(scores), 9)
        return np.mean(scores**2 @ (1 / axes.explained_variance_)), np.mean(residuals**2)

    limits = np.percentile(list(map(statistics, learning)), 99.5, axis=0)
    return [np.any(statistics(window) > limits) for window in later]


def by_evidently(learning, later):
    """Its default: half of the columns have drifted. Only the windows that count are run."""
    learning, rows = pd.concat(less_first_window(learning)), less_first_window(later)
    counted = [rows[i].assign(window=i) for i, w in enumerate(later) if w.fault is not None]
    with tempfile.TemporaryDirectory() as folder:
        learning.to_parquet(Path(folder, "learned.parquet"), index=False)
        pd.concat(counted).to_parquet(Path(folder, "windows.parquet"), index=False)
        script = Path(__file__).with_name("evidently_counts.py")
        command = os.environ["EVIDENTLY_PYTHON"], "-P", script, folder
        counts = map(int, subprocess.check_output(command).split())
    return [w.fault is not None and next(counts) >= learning.shape[1] / 2 for w in later]


def less_first_window(windows):
    """The rows of each. The peers know no units, so a unit's first mean is taken off for them."""
    first = {w.unit: w.rows.mean() for w in reversed(windows) if w.unit is not None}
    return [w.rows - first.get(w.unit, 0) for w in windows]


def ours(learning, later):
    def arguments(windows):
        sizes, first = [len(w.rows) for w in windows], windows[0]
        return {
            "X": pd.concat([w.rows for w in windows]),
            "states": np.repeat(np.arange(len(windows)), sizes),
            "units": None if first.unit is None else np.repeat([w.unit for w in windows], sizes),
            "times": None if first.times is None else pd.concat([w.times for w in windows]),
        }

    states = LIFE().fit(**arguments(learning)).check(**arguments(later)).states
    by_number = {int(name.rpartition("/")[2]): state for name, state in states.items()}
    return [by_number[i].flagged for i in range(len(later))]


METHODS = {"PCA chart": partial(figures, pca_chart), "lifestream": partial(figures, ours)}
if os.environ.get("EVIDENTLY_PYTHON"):
    METHODS["Evidently"] = partial(figures, by_evidently)
