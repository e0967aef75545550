"""A hidden-state model's densities, and a stretch of its series."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import cast

import numpy as np
import plotly.graph_objects as go

from lifestream.core.arrays import Array, Rows
from lifestream.hmm.cells import Alphabet, CellMap, JointPredictive
from lifestream.hmm.filtering import Model
from lifestream.hmm.model import JointModel, StateModel
from lifestream.hmm.stream import Chunk
from lifestream.report.charts import style
from lifestream.report.charts.style import canvas, label

MOST_CHANNELS = 6
_MOST_POINTS = 600
_MOST_SYMBOLS = 20


def regimes(
    model: Model, recent: Chunk | None, columns: Sequence[str], names: Sequence[str]
) -> go.Figure:
    """Draw a model of these `columns`, whose regimes have these `names`."""
    decoded = np.zeros(len(recent) if recent else 0, int)
    if recent:
        if isinstance(model, StateModel):
            decoded = np.concatenate([*model.posteriors(recent.split())]).argmax(axis=1)
        # A symbol is drawn at the number of its cell.
        pairs = zip(model.cells.alphabets, recent.values.T, strict=True)
        drawn = [np.where(np.isnan(x), x, one.index(x)) if one else x for one, x in pairs]
        recent = Chunk(np.column_stack(drawn), recent.starts)
    if isinstance(model, JointModel):
        return _channels(model, recent, decoded, columns, names)
    return _one_channel(model, recent, decoded, columns[0], names)


def _channels(
    model: JointModel,
    recent: Chunk | None,
    decoded: Rows,
    columns: Sequence[str],
    names: Sequence[str],
) -> go.Figure:
    """One row for each of the channels that set the regimes apart, the strongest traits first."""
    ranked = (trait for rank in zip_longest(*model.traits) for trait in rank if trait)
    telling = [int(channel) for trait in ranked for channel in trait.channels]
    shown = sorted(list(dict.fromkeys(telling or range(len(columns))))[:MOST_CHANNELS])
    titles = ["Each regime's median and central 90%", "The latest rows, by likeliest regime"]
    figure = canvas(titles if recent else titles[:1], 120 + 90 * len(shown))
    as_numbers = (None,) * len(columns)
    emissions = JointPredictive(
        model.edges, model.margins, model.means, np.eye(len(names)), as_numbers
    )
    quantiles = emissions.quantiles([0.05, 0.5, 0.95])
    if recent:
        drawn = np.arange(0, len(recent), -(-len(recent) // _MOST_POINTS))
        figure.update_layout(xaxis_domain=[0, 0.28], xaxis2_domain=[0.3, 1])
        figure.layout.annotations[1].x = 0.3
        figure.update_xaxes(title_text="Row", range=[-2, len(recent) + 1], row=1, col=2)
        figure.update_yaxes(matches="y", showticklabels=False, row=1, col=2)
    for lane, channel in enumerate(shown):
        # Each channel has a lane of its own, which its regimes' central 90% nearly fill.
        low, high = quantiles[:, channel].min(), quantiles[:, channel].max()
        ends = [low - (high - low) / 4, high + (high - low) / 4], [-lane - 0.45, -lane + 0.45]
        for i, name in enumerate(names):
            colour = style.COLOURS[i % len(style.COLOURS)]
            common = {"name": name, "legendgroup": name, "hovertemplate": "%{customdata:.4g}"}
            figure.add_scatter(
                x=[i] * 3,
                y=np.interp(quantiles[i, channel], *ends),
                customdata=quantiles[i, channel],
                mode="lines+markers",
                line={"color": colour, "width": 2},
                marker={"size": [3, 8, 3]},
                showlegend=not lane,
                **common,
            )
            if recent:
                rows = drawn[decoded[drawn] == i]
                figure.add_scatter(
                    x=rows,
                    y=np.interp(recent.values[rows, channel], *ends),
                    customdata=recent.values[rows, channel],
                    mode="markers",
                    marker={"color": colour, "size": 3},
                    showlegend=False,
                    row=1,
                    col=2,
                    **common,
                )
    figure.update_xaxes(showgrid=False).update_yaxes(zeroline=False, showgrid=False)
    return figure.update_layout(
        yaxis_tickvals=[-lane for lane in range(len(shown))],
        yaxis_ticktext=[label(columns[channel], 20) for channel in shown],
        yaxis_range=[0.5 - len(shown), 0.5],
        xaxis_showticklabels=False,
        xaxis_range=[-1, len(names)],
    )


def _one_channel(
    model: Model, recent: Chunk | None, decoded: Rows, column: str, names: Sequence[str]
) -> go.Figure:
    """The densities lie on their side, so that they share the series' axis of values."""
    if isinstance(model, StateModel):
        densities = model.emissions.density * model.shares[:, None]
        titles = ["Each regime's density, by its share", "The latest rows, by likeliest regime"]
    else:
        names, densities = ["All rows"], model.predictive(model.initial[None]).density
        titles = ["Density", "The latest rows"]

    figure, cells = canvas(titles if recent else titles[:1], 340), cast(CellMap, model.cells)
    if recent:
        line = {"color": style.GRID, "width": 1}
        at = {"row": 1, "col": 2}
        figure.add_scatter(
            y=recent.values[:, 0], mode="lines", line=line, hoverinfo="skip", showlegend=False, **at
        )
        figure.update_layout(xaxis_domain=[0, 0.28], xaxis2_domain=[0.3, 1])
        figure.layout.annotations[1].x = 0.3
        figure.update_yaxes(matches="y", showticklabels=False, **at)
        figure.update_xaxes(title_text="Row", range=[-2, len(recent) + 1], **at)
    for i, (name, density) in enumerate(zip(names, densities, strict=True)):
        colour, common = style.COLOURS[i % len(style.COLOURS)], {"name": name, "legendgroup": name}
        figure.add_scatter(
            x=density if isinstance(cells, Alphabet) else _smoothed(density, cells.widths),
            y=cells.midpoints,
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
                y=recent.values[rows, 0],
                mode="markers",
                marker=marker,
                showlegend=False,
                **common,
                **at,
            )
    # A long thin tail would otherwise take most of the axis.
    mass = np.cumsum(np.append(0, densities.sum(axis=0) * cells.widths))
    low, high = np.interp([0.001, 0.999], mass / mass[-1], cells.edges)
    if recent and np.isfinite(recent.values).any():
        low, high = min(low, np.nanmin(recent.values)), max(high, np.nanmax(recent.values))
    if isinstance(cells, Alphabet):
        ticks = [label(symbol, 20) for symbol in cells.symbols[:_MOST_SYMBOLS]]
        figure.update_layout(yaxis_tickvals=list(range(len(ticks))), yaxis_ticktext=ticks)
    margin = (high - low) / 20
    figure.update_yaxes(range=[low - margin, high + margin]).update_xaxes(showgrid=False)
    return figure.update_layout(
        yaxis_title_text=label(column, 40), xaxis_showticklabels=False, legend_traceorder="normal"
    )


def _smoothed(density: Array, widths: Array) -> Array:
    """Averaged over neighbouring cells, since whole-number values fill cells unevenly."""
    kernel = [1, 2, 3, 2, 1]
    return np.convolve(density * widths, kernel, "same") / np.convolve(widths, kernel, "same")
