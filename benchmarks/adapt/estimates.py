"""Each held-out state's score, estimated without its labels, beside NannyML's estimate.

python -m benchmarks.adapt.estimates --data DIR --nannyml PYTHON [--only TABLE ...]

The folds are those of `benchmarks.scores.tables`. NannyML gets the same predictions, and as its
reference the held-out predictions of the learning states, with their labels.
"""

import argparse
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.scores.predict import CASES
from benchmarks.scores.tables import folds, load, score
from lifestream import LIFEClassifier, LIFERegressor

MOST_ROWS = 2500


def for_nannyml(model, rows, outputs, unit):
    frame = pd.DataFrame(rows.X).add_prefix("x").assign(state=rows.states)
    if rows.metric == "r2":
        return frame.assign(truth=rows.y / unit, prediction=outputs / unit)
    frame = pd.DataFrame(outputs).add_prefix("p").assign(state=rows.states)
    return frame.assign(truth=np.searchsorted(model.classes_, rows.y), prediction=outputs.argmax(1))


def measure(data, folder, name):
    """For each held-out state: its table, fold and name, its score, and two estimates of that."""
    numbers = data.metric == "r2"
    for fold, (learning, held) in enumerate(folds(data)):
        model = (LIFERegressor if numbers else LIFEClassifier)(
            scoring=data.metric.replace("auc", "roc_auc")
        )
        case, unit = f"{name}-{fold}-{data.metric}", learning.y.std() if numbers else 1
        held_out = model.fit_heldout(learning.X, learning.y, learning.states)
        for_nannyml(model, learning, held_out, unit).to_csv(folder / f"{case}.reference.csv")
        predict, parts = model.predict if numbers else model.predict_proba, []
        for rows in held:
            ((state, estimate),) = model.estimate_scores(rows.X, rows.states).items()
            real = score(model, rows, learning, states=rows.states) / 100
            yield name, case, state, real, estimate, model.expected_.mean
            parts.append(for_nannyml(model, rows, predict(rows.X, rows.states), unit))
        pd.concat(parts).to_csv(folder / f"{case}.analysis.csv")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/results.md")
    parser.add_argument("--nannyml", metavar="PYTHON", help="of an environment that has nannyml")
    parser.add_argument("--only", nargs="+", default=CASES[:21], choices=CASES)
    options, rows, methods = parser.parse_args(), [], ["lifestream", "held-out mean"]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name in options.only:
            rows += measure(load(options.data, name, MOST_ROWS), Path(folder), name)
        states = pd.DataFrame(rows, columns=["table", "case", "state", "real", *methods])
        if options.nannyml:
            script = Path(__file__).with_name("nannyml_estimates.py")
            subprocess.run([options.nannyml, "-P", str(script), folder], check=True)
            theirs = pd.read_csv(Path(folder, "nannyml.csv"), dtype={"state": str})
            states, methods = states.merge(theirs).dropna(), [*methods, "NannyML"]
    errors = 100 * states[methods].sub(states.real, axis=0).abs().groupby(states.table).mean()
    errors.loc["Mean"] = errors.mean()
    print(f"Mean absolute error, in points\n{errors.round(1).to_string()}")


if __name__ == "__main__":
    main()
