"""What a user should know about a fit, in plain words."""

from __future__ import annotations

from collections.abc import Sequence

from lifestream.core.model import Model
from lifestream.core.selection import count_independent
from lifestream.core.wording import counted, listed

CONFOUNDED = 0.3
MANY = 16


def remarks(model: Model, columns: Sequence[str]) -> list[str]:
    found = [*_null_directions(model, columns)]
    cells = max(len(model.pool.embedder.classes), 1)
    needed = model.pool.rank + cells
    if small := [s for s, n in zip(model.states, model.rows, strict=True) if n < needed]:
        found.append(
            f"Too few rows for a covariance of {model.pool.rank} directions, so shrunk towards "
            f"the pool: {listed(small)}."
        )
    if model.pool.ridge.shape[1]:
        found.append(
            f"The target predicts {counted(model.pool.ridge.shape[1], 'direction')} without noise. "
            "Such directions are kept, with a small ridge; check that the target has not leaked "
            "into the features."
        )
    if model.confounding > CONFOUNDED:
        found.append(
            f"The target is confounded with the state, which explains {model.confounding:.0%} of "
            "its variation. What is removed as state dependence may be signal."
        )
    if model.independent < min(
        count_independent(model.eigenvalues, model.noise_floor), model.pool.rank
    ):
        found.append(
            "The target's effect changes with the state, by too little to show in the eigenvalues. "
            "That faint shortcut is ranked as the most dependent direction; more rows would "
            "locate it better."
        )
    elif not model.independent and model.settings.n_components == "auto":
        found.append(
            "No direction is state-independent: all lie above the noise floor. "
            f"k = {model.k} is where dependence grows most."
        )
    dropped, settings = model.pool.rank - model.k, model.settings
    if settings.conditional and settings.n_components == "auto" and dropped > max(model.k, MANY):
        found.append(
            f"k = {model.k} drops {dropped} of {model.pool.rank} directions. Where states differ a "
            "little in everything, a predictor does better with more: evaluate k on held-out "
            "states."
        )
    return found


def _null_directions(model: Model, columns: Sequence[str]) -> list[str]:
    null = model.null
    if model.prefilter is not None:
        return []
    found = []
    if null.constant:
        found.append(f"Dropped as constant: {listed(columns[i] for i in null.constant)}.")
    if null.directions:
        found.append(
            f"Dropped {counted(null.directions, 'null direction')}, from duplicate or collinear "
            f"columns among {listed(columns[i] for i in null.collinear)}."
        )
    return found
