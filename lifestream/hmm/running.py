"""What is kept of a series that arrives in parts."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from itertools import chain

import numpy as np

from lifestream.hmm.cells import PILOT_ROWS, CellMap, pilot_sample
from lifestream.hmm.chunks import Chunk, last_rows
from lifestream.hmm.series import Series
from lifestream.hmm.triples import Triples
from lifestream.hmm.watch import REFERENCE_ROWS


@dataclass(frozen=True, eq=False)
class Running:
    """The last rows of a series and, once there are enough to place the cells, its statistic."""

    recent: Chunk = field(default_factory=lambda: Chunk.unbroken(np.empty(0)))
    counted: Triples | None = None

    def extended(self, series: Series) -> Running:
        """Return the result of going on with `series`."""
        tail = reduce(Chunk.followed_by, last_rows(series, REFERENCE_ROWS), self.recent)
        recent, rows = tail[-REFERENCE_ROWS:], len(self.recent) + series.rows
        if self.counted is not None:
            # Two rows make no triple, but they complete the first ones of the new rows.
            new = Triples.count(self.counted.cells, chain([self.recent[-2:]], series), series.rows)
            return Running(recent, self.counted + new)
        if rows < PILOT_ROWS:
            return Running(recent)
        earlier = pilot_sample(self.recent.values, PILOT_ROWS * len(self.recent) // rows)
        later = pilot_sample(series.pilot(), PILOT_ROWS - len(earlier))
        cells = CellMap.from_pilot(np.concatenate([earlier, later]))
        return Running(recent, Triples.count(cells, chain([self.recent], series), rows))

    def triples(self) -> Triples:
        """Return the statistic of all the rows so far."""
        if self.counted is not None:
            return self.counted
        cells = CellMap.from_pilot(self.recent.values)
        return Triples.count(cells, [self.recent], len(self.recent))
