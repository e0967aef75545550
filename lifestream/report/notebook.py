"""Displays for notebooks. They are plain HTML: no script, and nothing is computed."""

from __future__ import annotations

from typing import Any

import numpy as np

from lifestream.evaluation import Evaluation
from lifestream.evaluation.results import METHODS, METRICS, format_score
from lifestream.monitor import Check
from lifestream.monitor.results import SEVERITY
from lifestream.pipeline.context import Context
from lifestream.pipeline.models import StoredModel
from lifestream.pipeline.status import status
from lifestream.report.conclusion import kept_dependence
from lifestream.report.text import templates
from lifestream_storage.errors import InputError, StoreError

MOST_ROWS = 20
_MOST_BARS = 160


def store_html(context: Context) -> str:
    try:
        found = status(context)
    except (InputError, StoreError) as error:
        return _render("unread", str(error))
    states = sorted(found.states.items(), key=lambda s: (not s[1].drifted, not s[1].unchecked))
    return _render("store", found, states, MOST_ROWS)


def model_html(model: StoredModel) -> str:
    values = model.eigenvalues - 1
    shown = np.unique(np.linspace(0, len(values) - 1, _MOST_BARS).round().astype(int))
    floor = max(model.noise_floor, 1e-12)
    logs = np.log(np.append(values[shown], floor).clip(floor / 100))
    *heights, level = 0.05 + 0.95 * (logs - logs.min()) / (np.ptp(logs) or 1)
    bars = list(zip(heights, shown < model.k, strict=True))
    return _render("model", model, kept_dependence(model), bars, level)


def check_html(check: Check) -> str:
    states = sorted(check.states.items(), key=lambda s: -SEVERITY.index(s[1].verdict))
    return _render("check", check, states, MOST_ROWS)


def evaluation_html(found: Evaluation) -> str:
    k, metric, rows = found.recommended_k or found.fitted_k, found.metric, []
    for method, own in found.to_dict()["methods"].items():
        row = next((row for row in own if row["k"] == k), own[0])
        units = {"mean": metric, "worst": metric} if metric else {}
        cells = [
            "" if row[name] is None else format_score(row[name], unit)
            for name, unit in (units | {"guess": None, "variance": None}).items()
        ]
        rows.append([METHODS[method], row["k"], *cells])
    scores = [f"Mean {METRICS[metric]}", "Worst state"] if metric else []
    return _render("evaluation", found, ["Method", "k", *scores, "State guessed", "Variance"], rows)


def _render(macro: str, *arguments: Any) -> str:
    return str(getattr(templates().get_template("notebook.html").module, macro)(*arguments))
