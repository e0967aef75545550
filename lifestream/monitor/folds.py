"""Which learning states a calibration holds out, and how its refits match the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from lifestream.core.model import Model
from lifestream.monitor.floor import LEAST_FLOOR

FOLDS = 10
MOST_HELD_OUT = 50
FEWEST_HELD_OUT = 3
_PLENTY = 100
_CLEAR_GAP = 3.0


def folds(
    model: Model, rows: Mapping[str, int], names: Sequence[str]
) -> list[tuple[Sequence[str], Sequence[str]]]:
    """The states of each refit, and those to try it on. `names` are in random order."""
    if len(names) < FEWEST_HELD_OUT:
        return []
    tried, others = names[:MOST_HELD_OUT], names[MOST_HELD_OUT:]
    # A fit from n rows errs by about k (rank − k) / n nats. Once that is well under the least
    # floor, more states would only cost time.
    enough = 4 * model.k * (model.pool.rank - model.k) / LEAST_FLOOR
    count = max(int(np.searchsorted(np.cumsum([rows[s] for s in others]), enough)) + 1, _PLENTY)
    if count <= len(others):
        return [(others[:count], tried)]
    count = min(ceil(FOLDS * len(tried) / len(names)), len(names))
    parts = [tried[start::count] for start in range(count)]
    return [([name for name in names if name not in fold], fold) for fold in parts]


def break_ties(refit: Model, model: Model) -> Model:
    """The refit, choosing as the model did among directions that it cannot tell apart.

    With few states, a dependent direction may show in just one of them. A refit without that state
    keeps it by chance, which the model, clear of it by a wide gap, could never do. Counting that
    would put the floor at several standard deviations.
    """
    stable, tied, excess = model.independent, refit.independent, model.eigenvalues - 1
    if not (model.k <= stable < tied and stable < len(excess)):
        return refit
    if excess[stable] < _CLEAR_GAP * excess[stable - 1]:
        return refit
    V = refit.eigenvectors.copy()
    wanted = (refit.pool.colouring @ V[:, :tied]).T @ model.directions[:, :stable]
    turn = np.linalg.qr(wanted, mode="complete").Q
    near = turn[:, :stable]
    turn[:, :stable] = near @ np.linalg.eigh(near.T * refit.eigenvalues[:tied] @ near)[1]
    V[:, :tied] = V[:, :tied] @ turn
    return replace(refit, eigenvectors=V)
