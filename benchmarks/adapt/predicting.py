"""Prediction in held-out states of real tables, beside other methods.

python -m benchmarks.adapt.predicting --data DIR [--tables NAME ...] [--methods NAME ...]
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np

from benchmarks.accuracy import protocol
from benchmarks.accuracy.reporting import Table, running
from benchmarks.adapt import peers
from lifestream import LIFEClassifier, LIFERegressor

PEERS = {
    "Plain": protocol.plain,
    "Tuned": peers.tuned,
    "Boosting": peers.boosting,
    "CORAL": peers.coral,
    "Linear OT": peers.linear_transport,
    "ComBat": peers.combat,
}
OURS = "LIFE", "LIFE, boosting"
DRAWS = 3
"""Of a third of each held-out state's classes."""


class Adapting:
    """Tells the estimator that the rows are one state."""

    def __init__(self, model):
        self.model = model

    def predict(self, X):
        return self.model.predict(X, states=np.zeros(len(X)))

    def predict_proba(self, X):
        return self.model.predict_proba(X, states=np.zeros(len(X)))


def ours(data, estimator=None):
    """The mean over held-out states of each figure."""
    kind, found = LIFERegressor if data.metric == "r2" else LIFEClassifier, []
    for learning, held in protocol.standardised(data, protocol.folds(data.states)):
        model = kind(estimator).fit(learning.X, learning.y, states=learning.states)
        ways, expected = {"adapting": Adapting(model), "row by row": model}, model.expected_
        for state in held:
            own = {way: protocol.score(m, state, learning) for way, m in ways.items()}
            inside = expected.low - 1e-9 <= own["adapting"] / 100 <= expected.high + 1e-9
            own |= {"expected": 100 * expected.mean, "in the interval, %": 100 * inside}
            if data.metric == "accuracy":
                parts = thirds(state, np.random.default_rng(len(found)))
                for way, m in ways.items():
                    scores = [protocol.score(m, part, learning) for part in parts]
                    own[f"a third, {way}"] = np.mean(scores)
            found.append(own)
    return {key: float(np.mean([own[key] for own in found])) for key in found[0]}


def thirds(state, rng):
    classes = np.unique(state.y)
    count = max(round(len(classes) / 3), 1)
    return [state[np.isin(state.y, rng.permutation(classes)[:count])] for _ in range(DRAWS)]


def measure(method, data):
    if method in PEERS:
        return {method: float(protocol.run(PEERS[method], data).mean())}
    found = ours(data, peers.trees(data.metric) if method == OURS[1] else None)
    return {f"{method}: {key}": value for key, value in found.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/results.md")
    parser.add_argument("--tables", nargs="+", default=protocol.TABLES)
    parser.add_argument("--methods", nargs="+", choices=[*OURS, *PEERS], default=["LIFE", *PEERS])
    parser.add_argument("--cache", type=Path, help="a folder that keeps finished figures")
    options = parser.parse_args(arguments)
    table = Table("Points")
    with running():
        for name in options.tables:
            data = protocol.load(options.data, name)
            for method in options.methods:
                file = options.cache and options.cache / f"{name} {method}.json"
                found = json.loads(file.read_text()) if file and file.exists() else None
                found = found or measure(method, data)
                if file:
                    file.write_text(json.dumps(found))
                for column, value in found.items():
                    table.add(name, column, value)
    rows = list(table.rows.values())
    for column in {column for row in rows for column in row}:
        table.add("Mean", column, np.mean([row[column] for row in rows if column in row]))
    print(table)


if __name__ == "__main__":
    main()
