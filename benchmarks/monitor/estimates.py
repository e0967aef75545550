"""The predictor's score without labels, beside NannyML: python -m benchmarks.monitor.estimates

Each table's states are dealt into four groups. A predictor learns from two, and the third is
checked without its labels. NannyML gets the same predictor's outputs, and the fourth group with its
labels as a reference, which lifestream does not see. That is done twice, on other groups.
"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.accuracy.protocol import TABLES, load
from benchmarks.monitor.activity import table
from lifestream import LIFE, LifestreamWarning
from lifestream.core.summarising.kernel import summarise
from lifestream.core.summarising.tags import encode


def outputs(life, X, y, states):
    """The predictor's output for each row, adapted to its state, as NannyML takes them."""
    predictor, parts = life._watch.predictor, []
    classes = np.array(predictor.task.classes)
    for name, summary in summarise(X, encode(states, "states"), None).items():
        own = states == name
        found = predictor.rule_for(summary)(X[own])
        part = pd.DataFrame(X[own]).add_prefix("x").assign(state=name)
        if len(classes):
            truth = pd.Categorical(y[own].astype(str), classes).codes
            part = pd.DataFrame(found).add_prefix("p").assign(state=name, truth=truth)
            parts.append(part.assign(prediction=found.argmax(axis=1)))
        else:
            unit = predictor.task.variances[0] ** 0.5
            parts.append(part.assign(truth=y[own] / unit, prediction=found[:, 0] / unit))
    return pd.concat(parts, ignore_index=True)


def measure(data, folder, name):
    X, y, states = (
        np.asarray(data.X, float),
        np.asarray(data.y),
        np.asarray(data.states).astype(str),
    )
    group = np.unique(states, return_inverse=True)[1] % 4
    for turn in 0, 2:
        new, reference = group == turn, group == turn + 1
        learning = ~new & ~reference
        life = LIFE().fit(X[learning], y[learning], states=states[learning])
        known, blind = (life.check(X[new], target, states[new]).states for target in (y[new], None))
        for state, found in known.items():
            if (real := found.performance) and (guess := blind[state].performance):
                case = f"{name}-{turn}-{real.metric}"
                yield name, case, state, real.score, guess.score, real.expected, real.too_low
        if metric := next(
            (own.performance.metric for own in known.values() if own.performance), ""
        ):
            for role, rows in ("reference", reference), ("analysis", new):
                path = folder / f"{name}-{turn}-{metric}.{role}.csv"
                outputs(life, X[rows], y[rows], states[rows]).to_csv(path, index=False)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds tables/")
    parser.add_argument("--nannyml", metavar="PYTHON", help="of an environment that has nannyml")
    parser.add_argument("--only", nargs="+", default=list(TABLES), choices=TABLES)
    options = parser.parse_args(arguments)
    rows = []
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", LifestreamWarning)
        for name in options.only:
            data = load(options.data, name)
            if len(np.unique(data.states)) >= 6:
                rows += measure(data, Path(folder), name)
        columns = ["table", "case", "state", "real", "lifestream", "held-out mean", "alarm"]
        found, methods = pd.DataFrame(rows, columns=columns), ["lifestream", "held-out mean"]
        if options.nannyml:
            script = Path(__file__).with_name("nannyml_estimates.py")
            subprocess.run([options.nannyml, "-P", str(script), folder], check=True)
            theirs = pd.read_csv(Path(folder, "nannyml.csv"), dtype={"state": str})
            found, methods = found.merge(theirs, "left"), [*methods, "NannyML"]
    errors = 100 * found[methods].sub(found.real, axis=0).abs().groupby(found.table).mean()
    alarms = found.groupby("table").alarm.agg(lambda own: f"{own.sum()}/{len(own)}")
    lines = [[name, *own.round(1), alarms[name]] for name, own in errors.iterrows()]
    lines.append(["Mean", *errors.mean().round(1), f"{found.alarm.sum()}/{len(found)}"])
    table(["Mean absolute error, in points", *methods, "Alarms with labels"], lines)


if __name__ == "__main__":
    main()
