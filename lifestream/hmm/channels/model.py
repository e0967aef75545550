"""The hidden states of several channels."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import axes
from lifestream.hmm.cells import MISSING
from lifestream.hmm.channels.quantiser import Quantiser
from lifestream.hmm.chunks import Floats
from lifestream.hmm.explicit import Evidence, StateModel
from lifestream.hmm.predictive import JointPredictive
from lifestream.hmm.regimes.traits import Trait


@dataclass(frozen=True, eq=False)
class JointModel(StateModel):
    """Each state emits its own mixture of the quantiser's cells, and so a density of any shape."""

    cells: Quantiser
    _: KW_ONLY
    edges: Floats = axes("channel", "edge")
    margins: Floats = axes("channel", "interval", "regime")
    """Each channel's own distribution in each state, over the intervals between its `edges`."""
    means: Floats = axes("regime", "channel")
    traits: tuple[tuple[Trait, ...], ...]
    """What sets each state apart."""

    @property
    def units(self) -> Floats:
        return self.cells.scale

    def predictive(self, beliefs: Floats) -> JointPredictive:
        return JointPredictive(self.edges, self.margins, self.means, beliefs)

    def evidence(self, values: Floats) -> Evidence:
        placed, shares = self.cells.place(values), self.cells.shares
        # Scaled by the share of the row's own cell, so that it reads as P(cell | state).
        own = placed.weights @ np.log(shares)
        table = placed.weights @ (self.emission / shares[:, None]) * np.exp(own)[:, None]
        lookup = np.where(placed.index == MISSING, MISSING, np.arange(len(values)))
        return Evidence(placed.index, table, lookup.astype(np.int16), own - placed.log_density)

    def emit(self, states: NDArray[np.intp], rng: np.random.Generator) -> Floats:
        return self.cells.draw(self.draw_cells(states, rng), rng)

    def draw_cells(self, states: NDArray[np.intp], rng: np.random.Generator) -> NDArray[np.intp]:
        """Draw one cell in each of these states."""
        index = np.empty_like(states)
        for state, shares in enumerate(self.emission.T):
            index[states == state] = rng.choice(len(shares), np.sum(states == state), p=shares)
        return index

    def reordered(self, order: NDArray[np.intp]) -> Self:
        return replace(
            super().reordered(order),
            margins=self.margins[:, :, order],
            means=self.means[order],
            traits=tuple(self.traits[state] for state in order),
        )
