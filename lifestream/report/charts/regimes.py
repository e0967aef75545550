"""A hidden-state model's densities, and a stretch of its series."""

from __future__ import annotations

import numpy as np
import plotly.graph_objects as go

from lifestream.core.arrays import Array
from lifestream.hmm.chunks import Chunk
from lifestream.hmm.explicit import ExplicitModel, stationary
from lifestream.hmm.model import Model
from lifestream.report.charts import style
from lifestream.report.charts.style import canvas, label


def regimes(model: Model, recent: Chunk | None, column: str) -> go.Figure:
    """The densities lie on their side, so that they share the series' axis of values."""
    decoded = np.zeros(len(recent) if recent else 0, int)
    if isinstance(model, ExplicitModel):
        names = [f"regime-{i}" for i in range(model.n_states)]
        densities = model.emissions.density * stationary(model.transition)[:, None]
        titles = ["Each regime's density, by its share", "The latest rows, by likeliest regime"]
        if recent:
            decoded = next(model.smooth([recent]))[1].argmax(axis=1)
    else:
        names, densities = ["All rows"], model.predictive(model.initial[None]).density
        titles = ["Density", "The latest rows"]

    figure, edges = canvas(titles if recent else titles[:1], 340), model.cells.edges
    if recent:
        line = {"color": style.GRID, "width": 1}
        at = {"row": 1, "col": 2}
        figure.add_scatter(
            y=recent.values, mode="lines", line=line, hoverinfo="skip", showlegend=False, **at
        )
        figure.update_layout(xaxis_domain=[0, 0.28], xaxis2_domain=[0.3, 1])
        figure.layout.annotations[1].x = 0.3
        figure.update_yaxes(matches="y", showticklabels=False, **at)
        figure.update_xaxes(title_text="Row", range=[-2, len(recent) + 1], **at)
    for i, (name, density) in enumerate(zip(names, densities, strict=True)):
        colour, common = style.COLOURS[i % len(style.COLOURS)], {"name": name, "legendgroup": name}
        figure.add_scatter(
            x=_smoothed(density, model.cells.widths),
            y=model.cells.midpoints,
            mode="lines",
            line={"color": colour, "width": 1.5},
            fill="tozerox",
            fillcolor=f"rgba{(*bytes.fromhex(colour[1:]), 0.2)}",
            hoverinfo="y+name",
            **common,
        )
        if recent:
            (rows,) = np.nonzero(decoded == i)
            marker = {"color": colour, "size": 4}
            figure.add_scatter(
                x=rows,
                y=recent.values[rows],
                mode="markers",
                marker=marker,
                showlegend=False,
                **common,
                **at,
            )
    # A long thin tail would otherwise take most of the axis.
    mass = np.cumsum(np.append(0, densities.sum(axis=0) * model.cells.widths))
    low, high = np.interp([0.001, 0.999], mass / mass[-1], edges)
    if recent and np.isfinite(recent.values).any():
        low, high = min(low, np.nanmin(recent.values)), max(high, np.nanmax(recent.values))
    margin = (high - low) / 20
    figure.update_yaxes(range=[low - margin, high + margin]).update_xaxes(showgrid=False)
    return figure.update_layout(
        yaxis_title_text=label(column, 40), xaxis_showticklabels=False, legend_traceorder="normal"
    )


def _smoothed(density: Array, widths: Array) -> Array:
    """Averaged over neighbouring cells, since whole-number values fill cells unevenly."""
    window = [1, 2, 3, 2, 1]
    return np.convolve(density * widths, window, "same") / np.convolve(widths, window, "same")
