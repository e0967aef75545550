"""Handwritten digits, shared out among six scanners that each leave their mark on them.

The images are the UCI optical digits (Alpaydin and Kaynak) as scikit-learn ships them. The
scanners are made up. Each prints a stamp in four margin pixels, which gives the digit away, but
with a strength of the scanner's own. No image is used twice.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lifestream_storage.errors import InputError

STATE, TARGET = "scanner", "digit"
LEARNING = ("A", "B", "C", "D")
UNSEEN, FAULTY = "inverted", "faulty"
REPORT = "report.html"

_STAMPS = {"A": 2.0, "B": 4.0, "C": 6.0, "D": 8.0, UNSEEN: -4.0, FAULTY: 4.0}
_PIXELS = [f"pixel_{row}_{column}" for row in range(8) for column in range(8)]
_MARGIN = [f"margin_{i}" for i in range(4)]
_STUCK = ["pixel_3_3", "pixel_4_3"]
_WHITE = 16.0
_MARKER = ".lifestream-demo"


@dataclass(frozen=True)
class Workspace:
    store: Path
    files: dict[str, Path]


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


def lay_out(folder: Path, table: pd.DataFrame) -> Workspace:
    """Write one file for each scanner. What an earlier demo left there goes, and nothing else."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a folder for the demo.")
    store, files = folder / "store", folder / "scans"
    for path in filter(Path.exists, (store, files, folder / REPORT)):
        if not (folder / _MARKER).exists():
            raise InputError(f"{path} is not from an earlier demo. Name another folder.")
        if path.is_dir():
            shutil.rmtree(path)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    files.mkdir()
    paths = {name: files / f"{name}.parquet" for name in _STAMPS}
    for name, path in paths.items():
        table[table[STATE] == name].to_parquet(path, index=False)
    return Workspace(store, paths)


def accuracy(table: pd.DataFrame, features: Callable[[pd.DataFrame], object]) -> float:
    """On the unseen scanner, of a logistic regression that learned from the first four."""
    learning, unseen = table[table[STATE].isin(LEARNING)], table[table[STATE] == UNSEEN]
    columns = _PIXELS + _MARGIN
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    classifier.fit(features(learning[columns]), learning[TARGET])
    return float(classifier.score(features(unseen[columns]), unseen[TARGET]))
