"""What a model keeps of a shortcut, or of something that might be one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from lifestream.core.arrays import Array, Rows, axes

LEVEL = 1e-3
"""The most often that states which differ only in ordinary ways may pass either test."""
STATE = "state"
"""Names the state itself as something to avoid."""


@dataclass(frozen=True, eq=False)
class Suspect:
    """Directions that a predictor leans on, and whose relation to the target is unsteady."""

    kind: Literal["effect", "attribute", "columns", "state"]
    """An effect whose size changes, clusters whose mix changes, or what the user named."""
    is_shortcut: bool
    """If not, the evidence cannot tell it from an honest effect."""
    patterns: Array = axes("feature", "pattern")
    """How the features move with it. Weights at right angles to these do not see it."""
    filters: Array = axes("feature", "filter")
    """`x @ filters` measures it."""

    def turned(self, X: Rows, centre: Array) -> Array:
        """The rows as they would be if it pointed the other way."""
        return X - 2 * (X - centre) @ self.filters @ self._moves.T

    def turned_weights(self, weights: Array) -> Array:
        """Weights that give on centred rows what `weights` would give on `turned` ones."""
        return weights - 2 * self.filters @ (self._moves.T @ weights)

    @property
    def _moves(self) -> Array:
        """How far the features move for each unit that a filter measures."""
        from scipy.linalg import pinv

        return self.patterns @ pinv(self.filters.T @ self.patterns)
