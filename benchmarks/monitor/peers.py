"""The monitor beside Evidently and Kolmogorov–Smirnov tests, on the same real windows.

python -m benchmarks.monitor.peers --data DIR --evidently PYTHON
"""

import argparse
import subprocess
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.monitor import streams
from benchmarks.monitor.activity import Kolmogorov, table
from lifestream import LifestreamWarning


def trials(folder):
    """Each stream's name, with its learning states, its harmless windows and its faulty ones."""
    yield "SKAB", *streams.skab_runs(folder)
    yield "Tennessee Eastman", *streams.plant_windows(folder, streams.ONSET)
    for learning, harmless, _ in streams.subject_folds(folder):
        yield "Activity", learning, harmless, list(map(streams.with_gain, harmless))


def flags(learning, windows, python):
    """By method, whether it flags each window."""
    X, states = streams.stack(learning)
    X = X.reset_index(drop=True)
    found = {"lifestream": [one.flagged for one in streams.judge(streams.learn(learning), windows)]}
    for name, calibrated in ("KS, Bonferroni", False), ("KS, calibrated", True):
        test = Kolmogorov(X, states, calibrated)
        found[name] = [test.flagged(window).any() for window in windows]
    if python:
        counts = evidently(python, X, windows)
        found["Evidently"] = counts >= X.shape[1] / 2
        found["Evidently, any column"] = counts > 0
    return found


def evidently(python, learned, windows):
    rows, numbers = streams.stack(windows)
    with tempfile.TemporaryDirectory() as folder:
        learned.to_parquet(Path(folder, "learned.parquet"), index=False)
        rows.assign(window=numbers).to_parquet(Path(folder, "windows.parquet"), index=False)
        script = Path(__file__).with_name("evidently_counts.py")
        printed = subprocess.check_output([python, "-P", str(script), folder], text=True)
    return np.array(printed.split(), int)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds series/ and activity/")
    parser.add_argument("--evidently", metavar="PYTHON", help="of an environment that has it")
    parser.add_argument("--quick", action="store_true", help="SKAB alone, to see that it works")
    options = parser.parse_args(arguments)
    cells = defaultdict(lambda: defaultdict(list))
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", LifestreamWarning)
        for name, learning, harmless, faulty in trials(options.data):
            for method, own in flags(learning, harmless + faulty, options.evidently).items():
                cells[method][f"{name}: false alarms"] += list(own[: len(harmless)])
                cells[method][f"{name}: caught"] += list(own[len(harmless) :])
            if options.quick:
                break
    rows = [[m, *(f"{sum(c)}/{len(c)}" for c in own.values())] for m, own in cells.items()]
    table(["Method", *cells["lifestream"]], rows)


if __name__ == "__main__":
    main()
