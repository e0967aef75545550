"""What is kept of a series that arrives in parts, and what of that may be pickled."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain

import numpy as np

from lifestream.hmm import fitting
from lifestream.hmm.cells import PILOT_ROWS, CellMap, pilot_sample
from lifestream.hmm.channels.fitting import fit_channels
from lifestream.hmm.channels.model import JointModel
from lifestream.hmm.channels.quantiser import Quantiser, pilot_rows
from lifestream.hmm.checks.watch import REFERENCE_ROWS
from lifestream.hmm.chunks import Chunk, last_rows
from lifestream.hmm.explicit import ExplicitModel
from lifestream.hmm.fitting import Expect, Fit
from lifestream.hmm.regimes.naming import follow
from lifestream.hmm.regimes.pairs import CellSeries, Pairs
from lifestream.hmm.regimes.sample import SeriesSample
from lifestream.hmm.series import Series
from lifestream.hmm.settings import Settings
from lifestream.hmm.triples import Triples

_LEAST_HELD_OUT = 1000


@dataclass(frozen=True, eq=False)
class Running:
    """The last rows of one channel and, once there are enough to place the cells, its statistic."""

    recent: Chunk = field(default_factory=lambda: Chunk.unbroken(np.empty(0)))
    counted: Triples | None = None
    withheld: int = 0
    """How many rows pickling has dropped. A draw from their model stands in for them."""

    def extended(self, series: Series) -> Running:
        """Return the result of going on with `series`."""
        tail = reduce(Chunk.followed_by, last_rows(series, REFERENCE_ROWS), self.recent)
        recent, rows = tail[-REFERENCE_ROWS:], len(self.recent) + series.rows
        if self.counted is not None:
            # Two rows make no triple, but they complete the first ones of the new rows.
            new = Triples.count(self.counted.cells, chain([self.recent[-2:]], series), series.rows)
            return Running(recent, self.counted + new, self.withheld)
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

    def solve(self, settings: Settings, earlier: Fit | None, expect: Expect | None = None) -> Fit:
        """Fit the rows so far. `earlier` is the last fit, if there was one."""
        rows = sample = self.recent.split()
        if earlier and (lacking := min(self.withheld, REFERENCE_ROWS - len(self.recent))):
            if isinstance(earlier.model, ExplicitModel):
                drawn = earlier.model.sample(lacking, np.random.default_rng(lacking))[0]
                sample = Chunk.unbroken(drawn, "drawn").split() + rows
            if settings.n_states == "validate" and len(self.recent) < _LEAST_HELD_OUT:
                settings = replace(settings, n_states=earlier.model.n_states)
        return fitting.fit(self.triples(), settings, rows, sample, expect)

    def without_rows(self) -> Running:
        """Return the counts alone, which freezes the cells."""
        return Running(counted=self.triples(), withheld=self.withheld + len(self.recent))


@dataclass(frozen=True, eq=False)
class RunningChannels:
    """The same for several channels, of which a sample is kept in place of the last rows."""

    sample: SeriesSample
    counted: Pairs[Quantiser] | None = None
    withheld: int = 0

    @property
    def recent(self) -> Chunk:
        return self.sample.chunk

    def extended(self, series: Series) -> RunningChannels:
        """Return the result of going on with `series`."""
        sample = self.sample.extended(series)
        if self.counted is not None:
            counted = self.counted + Pairs.count(self.counted.cells, series)
            return RunningChannels(sample, counted, self.withheld)
        if sample.seen < (enough := pilot_rows(series.row_shape[0])):
            return RunningChannels(sample)
        cells = Quantiser.from_pilot(sample.spread(enough))
        return RunningChannels(sample, Pairs.count(cells, chain(self.recent.split(), series)))

    def pairs(self) -> Pairs[Quantiser]:
        """Return the statistic of all the rows so far."""
        return self.counted or Pairs.count(
            Quantiser.from_pilot(self.sample.values), self.recent.split()
        )

    def solve(self, settings: Settings, earlier: Fit | None, expect: Expect | None = None) -> Fit:
        """Fit the rows so far. The regimes keep the order that they had in `earlier`."""
        pairs, rows = self.pairs(), self.recent
        coded = CellSeries.of(pairs.cells, rows)
        if earlier and self.withheld and isinstance(model := earlier.model, JointModel):
            share = min(self.sample.capacity / (self.withheld + self.sample.seen), 1)
            rng = np.random.default_rng(self.withheld)
            index = model.draw_cells(model.path(int(share * self.withheld), rng), rng)
            drawn = Chunk.unbroken(model.cells.draw(index, rng))
            rows = drawn.followed_by(rows)
            coded = CellSeries(index.astype(np.int16), drawn.starts).followed_by(coded)
        solved = fit_channels(pairs, settings, rows, coded, expect)
        if earlier is None:
            return solved
        places = follow(earlier.regimes, solved.regimes, rows.split())
        order = np.argsort(np.where(places < 0, earlier.model.n_states, places), kind="stable")
        return replace(solved, model=solved.regimes.reordered(order))

    def without_rows(self) -> RunningChannels:
        """Return the counts alone, which freezes the cells."""
        empty = SeriesSample.empty(self.sample.values.shape[1:])
        return RunningChannels(empty, self.pairs(), self.withheld + self.sample.seen)
