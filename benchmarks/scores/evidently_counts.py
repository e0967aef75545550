"""Evidently's side of `monitor`. It runs in an environment of its own, as it pins an old plotly."""

import os
import sys
import warnings
from pathlib import Path

import pandas as pd


def drifted_columns(reference, window):
    """How many columns have drifted, by the tests that Evidently chooses itself."""
    os.environ["DO_NOT_TRACK"] = "1"
    from evidently import Report
    from evidently.metrics import DriftedColumnsCount

    run = Report([DriftedColumnsCount()]).run(window, reference)
    return int(run.dict()["metrics"][0]["value"]["count"])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    learned = pd.read_parquet(folder / "learned.parquet")
    for _, rows in pd.read_parquet(folder / "windows.parquet").groupby("window"):
        print(drifted_columns(learned, rows.drop(columns="window")))
