"""Which channels set each regime apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lifestream.core.arrays import Array
from lifestream.hmm.cells import Alphabet
from lifestream.hmm.kernels import add_by_cell
from lifestream.hmm.smoothing import normalise

MOST_TRAITS = 3
_LEAST_STRENGTH = 0.03
"""In nats a row: a shift of a quarter of a standard deviation, or a spread a fifth larger."""


@dataclass(frozen=True)
class Trait:
    """One way in which a regime differs from the others."""

    kind: Literal["mean", "spread", "correlation", "frequency"]
    """The spread is the standard deviation."""
    channels: tuple[int | str, ...]
    """Two for a correlation, and otherwise one. Each is a name, or else a place."""
    value: float
    elsewhere: float
    """The same figure within the other regimes."""
    symbol: str | None = None
    """The one whose frequency differs."""

    def __str__(self) -> str:
        higher = self.value > self.elsewhere
        change = {
            "mean": "is higher" if higher else "is lower",
            "spread": "varies more" if higher else "varies less",
            "correlation": "correlate more" if higher else "correlate less",
            "frequency": f"is {self.symbol!r} {'more' if higher else 'less'} often",
        }[self.kind]
        names = " and ".join(map(str, self.channels))
        return f"{names} {change} ({self.value:.3g} against {self.elsewhere:.3g})"


def traits(
    values: Array, posterior: Array, alphabets: Sequence[Alphabet | None]
) -> tuple[tuple[Trait, ...], ...]:
    """Return each regime's strongest traits, ranked by the information that a row gives of them."""
    if posterior.shape[1] == 1:
        return ((),)
    frequencies = [
        _frequencies(channel, alphabet, values[:, channel], posterior)
        for channel, alphabet in enumerate(alphabets)
        if alphabet
    ]
    values = np.where([bool(alphabet) for alphabet in alphabets], 0, values)
    known = (~np.isnan(values)).astype(np.float64)
    counts = posterior.T @ known + 1e-300
    means = posterior.T @ (filled := np.nan_to_num(values)) / counts

    def scatter(state: int) -> Array:
        """Return the sums of products about the state's mean, and the rows behind each."""
        centred, weights = (filled - means[state]) * known, posterior[:, state]
        return np.array([centred.T * weights @ centred, known.T * weights @ known])

    states = range(len(means))
    total, contrasts = sum(scatters := [*map(scatter, states)]), []
    for state in states:
        inside, others = scatters[state], np.delete(np.arange(len(means)), state)
        elsewhere = np.sum((counts * means)[others], axis=0) / counts[others].sum(axis=0)
        candidates = _contrast(means[state], elsewhere, inside, total - inside)
        candidates += [by_state[state] for by_state in frequencies]
        candidates.sort(key=lambda candidate: -candidate[0])
        least = max(_LEAST_STRENGTH, candidates[0][0] / 10)
        contrasts.append(
            tuple(one for strength, one in candidates[:MOST_TRAITS] if strength >= least)
        )
    return tuple(contrasts)


def _contrast(
    mean: Array, elsewhere: Array, inside: Array, rest: Array
) -> list[tuple[float, Trait]]:
    covariances = np.array([np.divide(sums, np.maximum(rows, 1)) for sums, rows in (inside, rest)])
    variances = np.maximum(covariances.diagonal(axis1=1, axis2=2), 0)
    floor = 1e-4 * (variances.sum(axis=0) + (mean - elsewhere) ** 2) + 1e-150
    spreads = np.sqrt(variances + floor)
    correlations = np.clip(covariances / (spreads[:, :, None] * spreads[:, None]), -0.99, 0.99)
    shift = np.log1p((mean - elsewhere) ** 2 / np.sum(spreads**2, axis=0))
    stretch = np.log(spreads[0] / spreads[1]) ** 2
    turn = np.triu(np.log1p(np.subtract(*np.arctanh(correlations)) ** 2) / 2, 1)
    candidates: list[tuple[float, Trait]] = []
    for c in range(len(mean)):
        here, there = np.sqrt(variances[:, c]).tolist()
        candidates.append((shift[c], Trait("mean", (c,), float(mean[c]), float(elsewhere[c]))))
        candidates.append((np.log1p(stretch[c]), Trait("spread", (c,), here, there)))
    for place in np.argsort(-turn, axis=None)[:MOST_TRAITS].tolist():
        one, other = divmod(place, len(mean))
        here, there = correlations[:, one, other].tolist()
        candidates.append((turn[one, other], Trait("correlation", (one, other), here, there)))
    return candidates


def _frequencies(
    channel: int, alphabet: Alphabet, values: Array, posterior: Array
) -> list[tuple[float, Trait]]:
    """Return, for each state, the symbol whose frequency most sets it apart."""
    add_by_cell(
        alphabet.index(values), posterior, counts := np.zeros((len(alphabet), posterior.shape[1]))
    )
    here, there = normalise(counts), normalise(counts.sum(axis=1, keepdims=True) - counts)
    strengths = np.log1p((here - there) ** 2 / (here * (1 - here) + there * (1 - there) + 1e-4))
    return [
        (
            strengths[at],
            Trait(
                "frequency", (channel,), float(here[at]), float(there[at]), alphabet.symbols[at[0]]
            ),
        )
        for at in zip(strengths.argmax(axis=0), range(posterior.shape[1]), strict=True)
    ]
