"""Held-out scores across k."""

from __future__ import annotations

import numpy as np
import plotly.graph_objects as go

from lifestream.core.wording import METRICS, format_score
from lifestream.life.evaluation import Evaluation
from lifestream.life.evaluation.results import METHODS
from lifestream.report.charts import style
from lifestream.report.charts.style import canvas, hover

_LOOKS = {
    "life": {"color": style.KEPT, "width": 2.5},
    "pca": {"color": style.COLOURS[6], "width": 1.5},
    "raw": {"color": style.INK, "width": 1.5, "dash": "dash"},
    "erased": {"color": style.DISCARDED, "width": 1.5, "dash": "dot"},
    "centred": {"color": style.COLOURS[5], "width": 1.5, "dash": "dashdot"},
}


def scores(found: Evaluation, current_k: int | None = None) -> go.Figure:
    panels = {"guess": "State guessed (chance is 50%)", "variance": "Variance kept"}
    if found.metric:
        metric = METRICS[found.metric]
        panels = {
            "mean": f"Mean {metric}",
            "worst": f"Worst state's {metric}",
            "guess": panels["guess"],
        }
    figure, ks = canvas(list(panels.values()), 350), found.life.k
    for column, figures in enumerate(panels, 1):
        at = {"row": 1, "col": column}
        unit = found.metric if figures in ("mean", "worst") else None
        lowest = np.inf
        for method, name in METHODS.items():
            if (curve := getattr(found, method)) is None:
                continue
            values, level = getattr(curve, figures), method not in ("life", "pca")
            lowest = min(lowest, values.min())
            x, y = (ks, np.repeat(values, len(ks))) if level else (curve.k, values)
            each = zip(curve.k * len(ks) if level else x, y, strict=True)
            figure.add_scatter(
                x=x,
                y=y,
                name=name,
                mode="lines+markers" if method == "life" or len(ks) == 1 else "lines",
                line=_LOOKS[method],
                marker_size=5,
                legendgroup=method,
                showlegend=column == 1,
                zorder=int(method == "life"),
                **hover([f"{name}, k = {k}: {format_score(v, unit)}" for k, v in each]),
                **at,
            )
        if figures == "mean" and found.turned:
            points = zip(ks, found.robustness, found.turned.mean, strict=True)
            figure.add_scatter(
                x=ks,
                y=found.turned.mean,
                name="LIFE, if the unsteady effect turned",
                mode="lines",
                line=_LOOKS["life"] | {"dash": "dot"},
                **hover(
                    [f"k = {k}, robustness {r:.2f}: {format_score(v, unit)}" for k, r, v in points]
                ),
                **at,
            )
        figure.update_yaxes(tickformat="~g" if unit in ("r2", "roc_auc") else ".1~%", **at)
        if unit == "r2" and lowest < -1 < getattr(found.life, figures).max():
            figure.update_yaxes(range=[-1, 1.02], **at)  # an R² has no lower bound
        if figures == "guess":
            figure.update_yaxes(range=[0.45, 1.02], **at)

    marks = {current_k or found.fitted_k: ("Fitted", style.FAINT)}
    if found.recommended_k:
        marks[found.recommended_k] = "Recommended", style.KEPT
    for k, (name, colour) in marks.items():
        for column in range(1, len(panels) + 1):
            line, text = {"color": colour, "width": 1}, f"{name} k = {k:,}"
            figure.add_vline(k, line=line, name=text, showlegend=column == 1, row=1, col=column)
    figure.update_xaxes(title_text="Features kept, k", showgrid=False)
    return figure.update_xaxes(dtick=1 if ks[-1] <= 8 else None).update_layout(
        legend_traceorder="normal"
    )
