"""What is said of each regime, and how it keeps its name from one fit to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from lifestream.hmm.cells import Alphabet
from lifestream.hmm.model import JointModel, StateModel
from lifestream.hmm.smoothing import normalise
from lifestream.hmm.stream import Chunk
from lifestream.hmm.traits import MOST_TRAITS, Trait

_LEAST_OVERLAP = 0.2
"""Of the rows that either model gives to a pair of regimes, the share that both do."""


@dataclass(frozen=True)
class Regime:
    """One hidden state."""

    name: str
    share: float
    """Of the rows: in the long run for one channel, and of those learned from for several."""
    mean: float | None
    interval: tuple[float, float] | None
    """The central 90% of its values. This and `mean` are None for symbols or several channels."""
    duration: float
    """The mean rows of one stay."""
    traits: tuple[Trait, ...] = ()
    """What sets it apart among symbols or several channels, the strongest first."""


def regime_names(numbers: Sequence[int]) -> tuple[str, ...]:
    return tuple(f"regime-{number}" for number in numbers)


def describe(
    model: StateModel, names: Sequence[str], channels: Sequence[str]
) -> tuple[Regime, ...]:
    """Describe a model's states, which have these `names`."""
    regimes = []
    for state, (name, share) in enumerate(zip(names, model.shares.tolist(), strict=True)):
        leaving = float(1 - model.transition[state, state])
        regime = Regime(name, share, None, None, 1 / leaving if len(names) > 1 else np.inf)
        if isinstance(model, JointModel):
            traits = tuple(
                replace(trait, channels=tuple(channels[int(place)] for place in trait.channels))
                for trait in model.traits[state]
            )
            regimes.append(replace(regime, traits=traits))
        elif isinstance(model.cells, Alphabet):
            elsewhere = np.delete(model.emission * model.shares, state, axis=1).sum(axis=1)
            here, there = model.emission[:, state].tolist(), normalise(elsewhere).tolist()
            traits = tuple(
                Trait(
                    "frequency", (channels[0],), here[cell], there[cell], model.cells.symbols[cell]
                )
                for cell in np.argsort(np.subtract(there, here))[:MOST_TRAITS]
                if here[cell] > there[cell] + 0.01 and len(names) > 1
            )
            regimes.append(replace(regime, traits=traits))
        else:
            low, high = model.emissions.quantiles([0.05, 0.95])[state].tolist()
            mean = float(model.emissions.mean[state])
            regimes.append(replace(regime, mean=mean, interval=(low, high)))
    return tuple(regimes)


def follow(earlier: StateModel, later: StateModel, rows: Sequence[Chunk]) -> NDArray[np.intp]:
    """Return, for each of the later regimes, the earlier one that it continues, or -1.

    Both models decode the rows, so their cells need not agree. The earlier model has to give a
    regime that it never saw some name, so pairs are also weighed by how well it predicts the rows.
    """
    both, shared = (later, earlier), np.zeros((later.n_states, earlier.n_states))
    for new, old, after, before in zip(
        *(m.filter(rows) for m in both), *(m.posteriors(rows) for m in both), strict=True
    ):
        expected = np.exp(np.minimum(old.log_density - new.log_density, 0))
        shared += after.T * np.nan_to_num(expected) @ before
    overlap = shared / (shared.sum(axis=0) + shared.sum(axis=1)[:, None] - shared + 1e-300)
    places = np.full(later.n_states, -1, dtype=np.intp)
    for state, place in zip(*linear_sum_assignment(overlap, maximize=True), strict=True):
        if overlap[state, place] >= _LEAST_OVERLAP:
            places[state] = place
    return places
