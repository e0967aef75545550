"""Putting rows in order: by sequence and time within a span of rows, then span after span."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Array
from lifestream.hmm.stream import Chunk


@dataclass(frozen=True, eq=False)
class Outline:
    """What is needed of a segment to join it to its neighbours."""

    ends: Chunk
    """Of the first channel."""
    rows: int
    first: float
    last: float
    """The times of its first and last rows. Integers stay integers, for nanoseconds' sake."""


@dataclass(frozen=True, eq=False)
class Segment:
    """The rows of one sequence within a span, in time order."""

    chunk: Chunk
    rows: NDArray[np.intp]
    """Where in the span each row lies."""
    time: NDArray[Any]

    @property
    def outline(self) -> Outline:
        first = Chunk(self.chunk.values[:, :1], self.chunk.starts, self.chunk.sequence)
        return Outline(ends(first), len(self.rows), self.time[0].item(), self.time[-1].item())

    @property
    def unordered(self) -> int:
        """How many rows stood before the row that they follow in time."""
        return int(np.count_nonzero(np.diff(self.rows) < 0))

    @property
    def repeated(self) -> int:
        """How many rows have the time of the row before."""
        return int(np.count_nonzero(np.diff(self.time) == 0))


def ends(chunk: Chunk) -> Chunk:
    """Cut a chunk down to the rows that form triples with its neighbours.

    The triples of a stream are those inside each chunk, plus those of the stream of their ends.
    So chunks can be counted apart, in any order, and joined up once their order is known.
    """
    if len(chunk) <= 2:
        return Chunk(chunk.values.copy(), chunk.starts.copy(), chunk.sequence)
    both = chunk[:2].followed_by(chunk[-2:])
    both.starts[2] = True
    return both


def arrange(
    values: Array, time: NDArray[Any], codes: NDArray[Any], names: Sequence[str], max_gap: float
) -> list[Segment]:
    """Sort a span's rows into one segment for each sequence. Rows of one time keep their order.

    Parameters
    ----------
    values, time
        Of each row, as numbers. The values may have several channels.
    codes, names
        Row `i` belongs to the sequence `names[codes[i]]`.
    max_gap
        A row starts afresh after a longer step than this.
    """
    order = np.lexsort((time, codes))
    segments = []
    for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        starts = np.append(False, np.diff(time[rows]) > max_gap)
        segments.append(
            Segment(Chunk(values[rows], starts, names[codes[rows[0]]]), rows, time[rows])
        )
    return segments


def longest_usual_step(steps: NDArray[Any]) -> float:
    """Return the step in time beyond which rows are taken to be missing.

    A clock is regular if half its steps are within a tenth of the median, and then one lost tick
    is a gap. Between irregular events, only ten times the ninth decile is.
    """
    steps = steps[steps > 0]
    if not len(steps):
        return math.inf
    median = float(np.quantile(steps, 0.5, method="lower"))
    if np.mean(np.abs(steps - median) <= 0.1 * median) >= 0.5:
        return 1.5 * median
    return 10 * float(np.quantile(steps, 0.9))


@dataclass(frozen=True)
class Route:
    """An order in which to visit spans, so that every sequence runs forward in time."""

    spans: Sequence[Sequence[Outline]]
    order: list[int]
    follows: dict[tuple[int, str], int]
    """For the (span, sequence) of a segment, the span of the one that it goes on from, if any."""
    gaps: int
    overlaps: list[tuple[int, int, float]]
    """Two spans that cover some of the same time in a sequence, and what share of the second."""

    def fresh(self, visited: Iterable[int]) -> set[tuple[int, str]]:
        """Return the segments that do not follow on from the last one seen, if spans come so."""
        latest: dict[str, int] = {}
        segments = set()
        for span in visited:
            for outline in self.spans[span]:
                name = outline.ends.sequence
                if name not in latest or self.follows.get((span, name)) != latest[name]:
                    segments.add((span, name))
                latest[name] = span
        return segments

    def seams(self) -> Iterator[Chunk]:
        """Yield a stream of just those triples that lie across two spans or more."""
        fresh = self.fresh(self.order)
        for span in self.order:
            for outline in self.spans[span]:
                yield outline.ends.opened((span, outline.ends.sequence) in fresh)

    def with_neighbours(self, spans: Set[int]) -> set[int]:
        """Return these spans, and those that lead into them or go on from them."""
        links = [(span, before) for (span, _), before in self.follows.items()]
        return {*spans, *(end for link in links if not spans.isdisjoint(link) for end in link)}


def route(spans: Sequence[Sequence[Outline]], max_gap: float) -> Route:
    """Join the segments of each sequence end to end, except across a gap or an overlap."""
    by_sequence: dict[str, list[tuple[float, float, int]]] = defaultdict(list)
    for span, outlines in enumerate(spans):
        for outline in outlines:
            by_sequence[outline.ends.sequence].append((outline.first, outline.last, span))
    joined: dict[tuple[int, str], int] = {}
    successors: list[set[int]] = [set() for _ in spans]
    gaps, overlaps = 0, []
    for name, segments in by_sequence.items():
        for (_, end, before), (first, last, span) in pairwise(sorted(segments)):
            successors[before].add(span)
            if first < end:
                share = 1.0 if last <= end else (end - first) / (last - first)
                overlaps.append((before, span, share))
            elif first - end > max_gap:
                gaps += 1
            else:
                joined[span, name] = before
    order = _earliest_first(successors, [min(o.first for o in outlines) for outlines in spans])
    return Route(spans, order, joined, gaps, overlaps)


def _earliest_first(successors: list[set[int]], times: list[float]) -> list[int]:
    """Sort topologically. Where sequences disagree on the order, the earliest span goes next."""
    waiting = [0] * len(times)
    for spans in successors:
        for span in spans:
            waiting[span] += 1
    heap = [(waiting[span] > 0, time, span) for span, time in enumerate(times)]
    heapq.heapify(heap)
    order: dict[int, None] = {}
    while heap:
        *_, span = heapq.heappop(heap)
        if span not in order:
            order[span] = None
            for later in successors[span]:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(heap, (False, times[later], later))
    return list(order)
