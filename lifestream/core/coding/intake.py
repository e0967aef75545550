"""How rows as they are read become the features whose moments a model knows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lifestream.core.arrays import Array, Rows, axes
from lifestream.core.coding.encoding import Encoding
from lifestream.core.indicators import with_indicators
from lifestream.core.states import States, Summary


@dataclass(frozen=True, eq=False)
class Intake:
    """Narrow rows are summarised as they are, and their moments are encoded afterwards.

    Wide rows are encoded and projected onto the `prefilter` first.
    """

    encoding: Encoding | None = None
    prefilter: Array | None = axes("column", "feature", default=None)

    def encoded(self, X: Rows) -> Rows:
        """A prefilter of store format 1 has no fills, so a gap takes the mean of these rows."""
        if self.encoding is None:
            return with_indicators(X, {})[0][:, : X.shape[1]] if np.isnan(X.min()) else X
        return self.encoding(X)

    def over(self, states: States) -> States:
        """The states that the kernel gave, as the mathematics takes them."""
        return self.encoding.over(states) if self.encoding and self.prefilter is None else states

    def summary(self, raw: Summary) -> Summary:
        return self.encoding.summary(raw) if self.encoding and self.prefilter is None else raw
