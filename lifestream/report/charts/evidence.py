"""What held-out states showed of the predictor: its calibration, its errors, and what it reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go

from lifestream.adapt.prediction.evidence import Evidence
from lifestream.core.arrays import Array
from lifestream.report.charts import style
from lifestream.report.charts.style import canvas, hover, label

MOST_SHOWN = 12
"""Of the classes, and of the columns."""
_GUIDE = {"color": style.FAINT, "width": 1, "dash": "dash"}


def errors(evidence: Evidence, classes: Sequence[str]) -> go.Figure:
    """Calibration, beside the confusion matrix or the residuals. Of several targets, the first."""
    figure = canvas(["Calibration", "Each class's predictions" if classes else "Errors"], 380)
    shares, predicted, true = evidence.calibration[0].T
    ends = [0, 1] if classes else [min(*predicted, *true), max(*predicted, *true)]
    figure.add_scatter(x=ends, y=ends, mode="lines", line=_GUIDE, hoverinfo="skip")
    bins = zip(shares, predicted, true, strict=True)
    texts = [f"{share:.0%} of the rows: predicted {p:.3g}, true {t:.3g}" for share, p, t in bins]
    figure.add_scatter(x=predicted, y=true, line_color=style.KEPT, **hover(texts))
    titles = "Mean prediction", "Mean truth"
    if len(classes) == 2:
        titles = f"Predicted probability of {label(classes[1])}", "How often it was so"
    elif classes:
        titles = "Probability of the likeliest class", "How often it was right"
    figure.update_layout(xaxis_title_text=titles[0], yaxis_title_text=titles[1], showlegend=False)
    if evidence.confusion is not None:
        _add_confusion(figure, evidence.confusion, classes)
    elif evidence.residuals is not None:
        _add_residuals(figure, predicted, evidence.residuals[0])
    figure.layout.annotations[1].x = 0.58
    return figure.update_layout(xaxis_domain=[0, 0.42], xaxis2_domain=[0.58, 1])


def _add_confusion(figure: go.Figure, confusion: Array, classes: Sequence[str]) -> None:
    totals = confusion.sum(axis=1)
    shown = np.sort(np.argsort(-totals, stable=True)[:MOST_SHOWN])
    shares = (confusion / np.where(totals > 0, totals, 1)[:, None])[np.ix_(shown, shown)]
    names = [label(classes[i], 12) for i in shown]
    texts = [
        [
            f"Of {true}, {share:.1%} are called {said}"
            for said, share in zip(names, row, strict=True)
        ]
        for true, row in zip(names, shares, strict=True)
    ]
    figure.add_heatmap(
        z=shares.tolist(),  # as the page counts its cells
        zmin=0,
        zmax=1,
        colorscale=["white", style.KEPT],
        showscale=False,
        text=[[f"{share:.0%}" if share >= 0.005 else "" for share in row] for row in shares],
        texttemplate="%{text}",
        hovertext=texts,
        hoverinfo="text",
        row=1,
        col=2,
    )
    ticks = {"tickvals": list(range(len(names))), "ticktext": names, "showgrid": False}
    figure.update_layout(
        xaxis2={**ticks, "title_text": "Likeliest class"},
        yaxis2={**ticks, "title_text": "True class", "autorange": "reversed"},
    )


def _add_residuals(figure: go.Figure, predicted: Array, quantiles: Array) -> None:
    """Each box holds the middle half of a bin's errors, and its whiskers nine tenths."""
    parts = zip(("lowerfence", "q1", "median", "q3", "upperfence"), quantiles.T, strict=True)
    figure.add_box(x=predicted, line_color=style.KEPT, **dict(parts), row=1, col=2)
    figure.add_hline(0, line=_GUIDE, row=1, col=2)
    figure.update_layout(xaxis2_title_text="Prediction", yaxis2_title_text="Truth less prediction")


def importances(shares: Array, columns: Sequence[str]) -> go.Figure:
    """`columns` names the column of each feature, so a category's levels are added up."""
    totals: Counter[str] = Counter()
    for name, share in zip(columns, shares, strict=True):
        totals[name] += share
    names, values = zip(*totals.most_common(MOST_SHOWN), strict=True)
    figure = canvas(["How much the predictions rest on each column"], 60 + 24 * len(names))
    places = list(range(len(names)))
    figure.add_bar(
        x=values,
        y=places,
        orientation="h",
        marker_color=style.KEPT,
        text=[f"{value:.0%}" for value in values],
        textposition="outside",
        **hover([label(name, 80) for name in names]),
    )
    ticks = {"tickvals": places, "ticktext": [f"{label(name)}  " for name in names]}
    figure.update_yaxes(**ticks, autorange="reversed", showgrid=False, tickfont_color=style.INK)
    return figure.update_xaxes(range=[0, 1.12 * values[0]], visible=False)
