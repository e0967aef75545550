"""What is kept of a series that arrives in parts, and what of that may be pickled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from lifestream.hmm import fitting
from lifestream.hmm.baum_welch import Expect
from lifestream.hmm.checks import Reference
from lifestream.hmm.counts import Counts, pilot_rows, place_cells
from lifestream.hmm.fitting import Fit
from lifestream.hmm.model import JointModel, StateModel
from lifestream.hmm.regimes import follow
from lifestream.hmm.settings import Settings
from lifestream.hmm.stream import Chunk, Sample, Series

_LEAST_HELD_OUT = 1000


@dataclass(frozen=True, eq=False)
class Running:
    """A sample of the rows and, once there are enough to place the cells, their counts."""

    names: tuple[str, ...]
    """Of the channels, if a frame gave several."""
    sample: Sample
    counted: Counts | None = None
    tail: Chunk | None = None
    """The last two rows, which complete the first triples of the next part."""
    solved: Fit | None = None
    current: bool = False
    """Whether `solved` covers every row."""
    withheld: int = 0
    """How many rows pickling has dropped. A draw from their model stands in for them."""
    reference: Reference | None = None
    """What a check compares with, for those rows."""

    @property
    def channels(self) -> int:
        return int(self.sample.values.shape[1])

    def extended(self, series: Series) -> Running:
        """Return the result of going on with `series`."""
        sample, counted, tail = self.sample.extended(series), self.counted, self.tail

        def chunks() -> Iterator[Chunk]:
            nonlocal tail
            for chunk in series:
                tail = (tail.followed_by(chunk[-2:]) if tail else chunk)[-2:]
                yield chunk

        if counted:
            counted += Counts.of(counted.cells, chunks(), series.rows, self.tail)
        elif sample.seen >= (enough := pilot_rows(self.channels)):
            rows = chain(self.sample.chunk.split(), chunks())
            counted = Counts.of(place_cells(sample.spread(enough)), rows, sample.seen)
        return replace(self, sample=sample, counted=counted, tail=tail, current=False)

    def counts(self) -> Counts:
        """Return the statistic of all the rows so far."""
        rows = self.sample.chunk
        return self.counted or Counts.of(place_cells(rows.values), rows.split(), len(rows))

    def solve(self, settings: Settings, expect: Expect | None = None) -> Fit:
        """Fit the rows so far. Regimes of several channels keep the order that they had."""
        rows, earlier = self.sample.chunk, self.solved.model if self.solved else None
        if earlier and self.withheld:
            if settings.n_states == "validate" and len(rows) < _LEAST_HELD_OUT:
                settings = replace(settings, n_states=earlier.n_states)
            if isinstance(earlier, StateModel):
                share = min(self.sample.capacity / (self.withheld + self.sample.seen), 1)
                rng = np.random.default_rng(self.withheld)
                drawn, _ = earlier.sample(int(share * self.withheld), rng)
                rows = Chunk.unbroken(drawn).followed_by(rows)
        solved = fitting.fit(self.counts(), rows, settings, expect)
        if not isinstance(earlier, JointModel):
            return solved
        places = follow(earlier, solved.regimes, rows.split())
        order = np.argsort(np.where(places < 0, earlier.n_states, places), kind="stable")
        return replace(solved, model=solved.regimes.reordered(order))

    def without_rows(self, reference: Reference) -> Running:
        """Return the counts and the model alone, which freezes the cells."""
        return replace(
            self,
            sample=Sample.empty(self.channels),
            counted=self.counts(),
            tail=None,
            withheld=self.withheld + self.sample.seen,
            reference=reference,
        )
