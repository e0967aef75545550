"""An evaluation as tables of text, for the terminal, the report and notebooks."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lifestream.core.wording import METRICS, format_score
from lifestream.evaluation.metrics import Interval

if TYPE_CHECKING:
    from lifestream.evaluation.results import Evaluation

Table = tuple[list[str], list[list[str]]]
"""Headers and rows."""

METHODS = {
    "life": "LIFE",
    "pca": "PCA",
    "raw": "Raw features",
    "erased": "State means erased",
    "centred": "Each state centred",
}


def score_table(found: Evaluation) -> Table:
    """A row for each metric."""
    life = f"LIFE, k = {found.recommended_k or found.fitted_k:,}"
    return ["Mean (95% interval)", "Constant guess", "Raw features", life, "Gain"], [
        [
            METRICS.get(own.metric, own.metric),
            *(_interval(part, own.metric) for part in (own.trivial, own.raw, own.life, own.gain)),
        ]
        for own in found.scores
    ]


def method_table(found: Evaluation) -> Table:
    """A row for each method, at the recommended k or else the fitted one."""
    k, metric, rows = found.recommended_k or found.fitted_k, found.metric, []
    units = ({"mean": metric, "worst": metric} if metric else {}) | {
        "guess": None,
        "variance": None,
    }
    for method, own in found.to_dict()["methods"].items():
        row = next((row for row in own if row["k"] == k), own[0])
        cells = ["" if row[n] is None else format_score(row[n], unit) for n, unit in units.items()]
        rows.append([METHODS[method], str(row["k"]), *cells])
    scores = [f"Mean {METRICS.get(metric, metric)}", "Worst state"] if metric else []
    return ["Method", "k", *scores, "State guessed", "Variance"], rows


def _interval(own: Interval, metric: str) -> str:
    if np.isnan(own.mean):
        return ""
    mean, low, high = (format_score(value, metric) for value in (own.mean, own.low, own.high))
    return f"{mean} ({low} to {high})" if np.isfinite(own.low) and low != high else mean
