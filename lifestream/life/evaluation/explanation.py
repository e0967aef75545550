"""Which states and which input columns lie behind each dependent direction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.states import States, Summary
from lifestream.core.wording import leaders, totals
from lifestream.life.model import Model
from lifestream.life.ratio import state_term

MOST_COLUMNS = 20


@dataclass(frozen=True)
class Direction:
    """One state-dependent direction. Shares are listed largest first.

    Attributes
    ----------
    number : int
        Its place in the spectrum, counted from 1 at the least dependent.
    kept : bool
    dependence : float
        In nats.
    of_means : float
        The share of the states' differences that lies in their means, not their covariances.
    states : dict
        Each state's share of the dependence.
    columns : dict
        The 20 columns that move most, each with its share of the movement, measured in the
        columns' own standard deviations.
    """

    number: int
    kept: bool
    dependence: float
    of_means: float
    states: dict[str, float] = field(repr=False)
    columns: dict[str, float] = field(repr=False)

    def __str__(self) -> str:
        kind = "mean" if self.of_means >= 0.5 else "covariance"
        return (
            f"Direction {self.number} ({self.dependence:.3g} nats, mostly {kind}): "
            f"states {leaders(self.states)}; columns {leaders(self.columns)}."
        )


@dataclass(frozen=True)
class Explanation:
    """Where a model's state dependence comes from. `str` gives it as text.

    Attributes
    ----------
    directions : tuple of Direction
        Most dependent first. Empty if all are kept and within sampling noise.
    states, columns : dict
        As for one direction, over all that are discarded or above the noise floor.
    """

    directions: tuple[Direction, ...]
    states: dict[str, float] = field(repr=False)
    columns: dict[str, float] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON."""
        return vars(self) | {"directions": [dict(vars(d)) for d in self.directions]}

    def __str__(self) -> str:
        lines = map(str, self.directions)
        return "\n".join(lines) or "No direction depends on the state beyond sampling noise."


def explain_model(
    model: Model, states: States, columns: Sequence[str], directions: int = 10
) -> Explanation:
    """Attribute the `directions` most dependent directions, in one pass over the states."""
    model.require_basis("explain")
    if not (isinstance(directions, int | np.integer) and directions >= 1):
        raise DataError(f"directions must be a whole number from 1, not {directions!r}.")
    dependent = np.arange(min(model.k, model.independent), model.pool.rank)[::-1]
    if not len(dependent):
        return Explanation((), {}, {})
    priors = dict(zip(model.states, model.priors, strict=True))
    states, columns = model.compared(states), model.columns(columns)
    parts, shifted, stretched, usual = states.total(partial(_parts, model, priors, dependent))
    names = sorted(parts)
    whole = np.stack([parts[name] for name in names])
    dependence = whole.sum(axis=0)
    # Against the other states and not the pool, which shifted means alone make wider than each.
    of_covariances = (stretched - np.sum(usual**2, axis=0)).clip(0) / 2
    of_means = shifted / np.maximum(shifted + of_covariances, np.finfo(float).tiny)
    moves = model.movements(dependent)
    return Explanation(
        tuple(
            Direction(
                number=int(dependent[i]) + 1,
                kept=bool(dependent[i] < model.k),
                dependence=float(dependence[i]),
                of_means=float(of_means[i]),
                states=_shares(names, whole[:, i]),
                columns=_shares(columns, moves[:, i], MOST_COLUMNS),
            )
            for i in range(min(directions, len(dependent)))
        ),
        _shares(names, whole.sum(axis=1)),
        _shares(columns, moves / moves.sum(axis=0) @ dependence, MOST_COLUMNS),
    )


def _parts(
    model: Model, priors: Mapping[str, float], chosen: np.ndarray, name: str, summary: Summary
) -> tuple[dict[str, Array], Array, Array, Array]:
    """Along each direction `v`, times the prior: the divergence, `‖G′ᵀv‖²`, `‖H′v‖²` and `H′v`."""
    term = state_term(model, summary.moments)
    if term is None:
        raise DataError(f"The rows of {name!r} are no longer those that were learned. Fit again.")
    state = model.pool.standardise(summary.moments)
    V, p = model.eigenvectors[:, chosen], priors[name]
    spread = state.H @ V
    return (
        {name: p * (term.diagonal()[chosen] - 1).clip(0) / 2},
        p * np.sum((state.G.T @ V) ** 2, axis=0),
        p * np.sum(spread**2, axis=0),
        p * spread,
    )


def _shares(names: Sequence[str], sizes: Array, most: int | None = None) -> dict[str, float]:
    return dict(list(totals(names, sizes / (sizes.sum() or 1.0)).items())[:most])
