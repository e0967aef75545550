"""The protocol for prediction in new states: thirteen real tables, their folds and their scores.

States are sorted by name and dealt into five folds. A method learns from the other folds'
standardised columns, each held-out state is scored on its own, and the scores are averaged over
states, in points.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from lifestream.core.arrays import Rows

FOLDS = 5
TABLES = (
    "vowel",
    "emg_gestures",
    "activity",
    "gas",
    "landmine",
    "crc_microbiome",
    "bbbc021_moa",
    "sc_mixology",
    "office_googlenet",
    "fcon1000_age",
    "house_prices",
    "beijing_air",
    "parkinsons",
)
_IN_FOLDERS = {"activity": ("subject", "activity"), "gas": ("batch", "gas")}
"""The state and target columns of the tables that are folders of files."""


@dataclass(frozen=True)
class Data:
    """Rows of one table. `y` is text for classes, and `metric` is "accuracy", "auc" or "r2"."""

    X: Rows
    y: Rows
    states: Rows
    metric: str

    def __getitem__(self, rows: Any) -> Data:
        return replace(self, X=self.X[rows], y=self.y[rows], states=self.states[rows])


Split: TypeAlias = tuple[Rows, Rows]
"""The names of the learning states, and of the held-out ones."""
Method: TypeAlias = Callable[[Data], Any]
"""From learning rows to a fitted model, which has `predict`, and `predict_proba` for the AUC.

The model is given one whole held-out state at a time, so it may adapt to it.
"""


def load(folder: Path, name: str) -> Data:
    """One of `TABLES`, or any other `tables/NAME.parquet` with a `state` and a `target`."""
    if name in _IN_FOLDERS:
        frame = pd.concat(map(pd.read_parquet, sorted((folder / name).glob("*.parquet"))))
    else:
        frame = pd.read_parquet(folder / "tables" / f"{name}.parquet")
    states, y = (frame.pop(column) for column in _IN_FOLDERS.get(name, ("state", "target")))
    X = frame.drop(columns="time", errors="ignore").to_numpy(float)
    if y.dtype.kind == "f":
        return Data(X, y.to_numpy(float), states.to_numpy(), "r2")
    metric = "auc" if name == "landmine" else "accuracy"
    return Data(X, y.to_numpy(str), states.to_numpy(), metric)


def folds(states: Rows) -> list[Split]:
    """Five folds, or one for each state if there are fewer."""
    names = np.unique(states)
    held = [names[i::FOLDS] for i in range(min(FOLDS, len(names)))]
    return [(np.setdiff1d(names, own), own) for own in held]


def pairs(states: Rows) -> list[Split]:
    """Up to five pairs of states to learn from, spread over the names. The rest are held out."""
    names = np.unique(states)
    firsts = np.unique(np.arange(FOLDS) * len(names) // FOLDS)
    learning = [names[[i, (i + 1) % len(names)]] for i in firsts]
    return [(two, np.setdiff1d(names, two)) for two in learning]


def standardised(data: Data, splits: Iterable[Split]) -> Iterator[tuple[Data, list[Data]]]:
    """Each split's learning rows and its held-out states, in the learning rows' deviations."""
    for learning, held in splits:
        seen = np.isin(data.states, learning)
        scaled = replace(data, X=StandardScaler().fit(data.X[seen]).transform(data.X))
        yield scaled[seen], [scaled[data.states == name] for name in held]


def plain_model(metric: str) -> Any:
    """scikit-learn's ridge or logistic regression with its default penalty, not yet fitted."""
    return Ridge() if metric == "r2" else LogisticRegression(max_iter=2000)


def plain(learning: Data) -> Any:
    """The `Method` to beat."""
    return plain_model(learning.metric).fit(learning.X, learning.y)


def score(model: Any, held: Data, learning: Data) -> float:
    """One state's accuracy, AUC or `1 − MSE / learning variance`, in points."""
    if held.metric == "auc":
        return 100 * roc_auc_score(held.y, model.predict_proba(held.X)[:, 1])
    predicted = model.predict(held.X)
    if held.metric == "r2":
        return 100 * (1 - np.mean((predicted - held.y) ** 2) / learning.y.var())
    return 100 * np.mean(predicted == held.y)


def run(method: Method, data: Data, splits: Iterable[Split] | None = None) -> Rows:
    """The score of every held-out state. Their mean is the table's figure."""
    scores = []
    for learning, held in standardised(data, folds(data.states) if splits is None else splits):
        model = method(learning)
        scores += [score(model, state, learning) for state in held]
    return np.array(scores)
