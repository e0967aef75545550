"""Handwritten digits, shared out among six scanners that each leave their mark on them.

The images are the UCI optical digits (Alpaydin and Kaynak) as scikit-learn ships them. The
scanners are made up. Each prints a stamp in four margin pixels, which gives the digit away, but
with a strength of the scanner's own. No image is used twice. For the batch effect, the same
images are scanned without a stamp, under four uneven lamps.
"""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lifestream_storage.errors import InputError

STATE, TARGET, LAMP = "scanner", "digit", "lamp"
LEARNING = ("A", "B", "C", "D")
UNSEEN, FAULTY, LAMPS = "inverted", "faulty", "lamps"
REPORT, LAMPS_REPORT = "report.html", "lamps-report.html"

_STAMPS = {"A": 2.0, "B": 4.0, "C": 6.0, "D": 8.0, UNSEEN: -4.0, FAULTY: 4.0}
_PIXELS = [f"pixel_{row}_{column}" for row in range(8) for column in range(8)]
_MARGIN = [f"margin_{i}" for i in range(4)]
_STUCK = ["pixel_3_3", "pixel_4_3"]
_WHITE = 16.0
_MARKER = ".lifestream-demo"


@dataclass(frozen=True)
class Workspace:
    store: Path
    lamps_store: Path
    files: dict[str, Path]
    outputs: Path


def scan(seed: int = 0) -> pd.DataFrame:
    """One row for each image, with its scanner and its digit."""
    rng, digits = np.random.default_rng(seed), load_digits()
    order = rng.permutation(len(digits.target))
    labels = digits.target[order]
    scanner = np.arange(len(order)) * len(_STAMPS) // len(order)
    stamps = rng.normal(size=(10, len(_MARGIN)))[labels]
    margin = _WHITE / 2 + np.array([*_STAMPS.values()])[scanner, None] * stamps
    values = np.hstack([digits.data[order], margin])
    table = pd.DataFrame(values + rng.normal(size=values.shape), columns=_PIXELS + _MARGIN)
    table[STATE], table[TARGET] = np.array([*_STAMPS])[scanner], labels
    table.loc[table[STATE] == FAULTY, _STUCK] = 2 * _WHITE
    return table


def scan_under_lamps(seed: int = 0) -> pd.DataFrame:
    """One row for each image, with its lamp and its digit. Each lamp lights one side most."""
    rng, digits = np.random.default_rng(seed), load_digits()
    lamp = rng.integers(4, size=len(digits.target))
    down, across = np.mgrid[:8, :8].reshape(2, -1) / 7
    light = _WHITE / 2 * np.array([down, 1 - down, across, 1 - across])
    values = digits.data + light[lamp] + rng.normal(size=digits.data.shape)
    sides = np.array(["bottom", "top", "right", "left"])
    return pd.DataFrame(values, columns=_PIXELS).assign(
        **{LAMP: sides[lamp], TARGET: digits.target}
    )


def lay_out(folder: Path, table: pd.DataFrame, lamps: pd.DataFrame) -> Workspace:
    """Write one file for each scanner. What an earlier demo left there goes, and nothing else."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for the demo.")
    store, lamps_store = folder / "store", folder / "lamps-store"
    files, outputs = folder / "scans", folder / "outputs"
    reports = folder / REPORT, folder / LAMPS_REPORT
    for path in filter(Path.exists, (store, lamps_store, files, outputs, *reports)):
        if not (folder / _MARKER).exists():
            raise InputError(f"{path} is not from an earlier demo. Name another folder.")
        if path.is_dir():
            shutil.rmtree(path)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    files.mkdir()
    outputs.mkdir()
    paths = {name: files / f"{name}.parquet" for name in _STAMPS}
    for name, path in paths.items():
        table[table[STATE] == name].to_parquet(path, index=False)
    paths[LAMPS] = files / f"{LAMPS}.parquet"
    lamps.to_parquet(paths[LAMPS], index=False)
    return Workspace(store, lamps_store, paths, outputs)


def plain_accuracy(table: pd.DataFrame) -> float:
    """On the unseen scanner, of a logistic regression that learned from the first four."""
    learning, unseen = table[table[STATE].isin(LEARNING)], table[table[STATE] == UNSEEN]
    columns = _PIXELS + _MARGIN
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    classifier.fit(learning[columns], learning[TARGET])
    return float(classifier.score(unseen[columns], unseen[TARGET]))


def predicted_accuracy(path: Path) -> float:
    """Of the predictions in this file, through which the true digits were passed."""
    rows = pd.read_parquet(path)
    return float((rows[f"predicted_{TARGET}"].astype(int) == rows[TARGET].astype(int)).mean())


def guessed(path: Path) -> dict[str, float]:
    """How often an image's nearest neighbours in this file give its lamp, and its digit."""
    rows = pd.read_parquet(path)
    return {
        name: float(cross_val_score(KNeighborsClassifier(), rows[_PIXELS], rows[name]).mean())
        for name in (LAMP, TARGET)
    }
