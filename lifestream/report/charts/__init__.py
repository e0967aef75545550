"""Plotly figures of plain results. `lifestream.plots` is their public face."""
