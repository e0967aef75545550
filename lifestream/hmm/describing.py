"""What is said of each regime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lifestream.hmm.channels.model import JointModel
from lifestream.hmm.explicit import StateModel, stationary
from lifestream.hmm.regimes.traits import Trait


@dataclass(frozen=True)
class Regime:
    """One hidden state."""

    name: str
    share: float
    """Of the rows: in the long run for one channel, and of those learned from for several."""
    mean: float | None
    interval: tuple[float, float] | None
    """The central 90% of its values. This and `mean` are None for several channels."""
    duration: float
    """The mean rows of one stay."""
    traits: tuple[Trait, ...] = ()
    """What sets it apart among several channels, the strongest first."""


def regime_names(numbers: Sequence[int]) -> tuple[str, ...]:
    return tuple(f"regime-{number}" for number in numbers)


def describe(
    model: StateModel, names: Sequence[str], channels: Sequence[str]
) -> tuple[Regime, ...]:
    """Describe a model's states, which have these `names`."""
    leaving = (1 - model.transition.diagonal()).tolist()
    durations = [1 / chance if model.n_states > 1 else float("inf") for chance in leaving]
    if isinstance(model, JointModel):
        named = [
            tuple(
                Trait(t.kind, tuple(channels[int(c)] for c in t.channels), t.value, t.elsewhere)
                for t in own
            )
            for own in model.traits
        ]
        shares = model.initial.tolist()
        return tuple(
            Regime(name, shares[i], None, None, durations[i], named[i])
            for i, name in enumerate(names)
        )
    shares, means = stationary(model.transition).tolist(), model.emissions.mean.tolist()
    intervals = model.emissions.quantiles([0.05, 0.95]).tolist()
    return tuple(
        Regime(name, shares[i], means[i], tuple(intervals[i]), durations[i])
        for i, name in enumerate(names)
    )
