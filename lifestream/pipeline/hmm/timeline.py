"""Some columns of a store's rows, read a span at a time and joined up in time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise
from operator import add, attrgetter
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from lifestream.compute.progress import tick
from lifestream.compute.runner import Compute
from lifestream.core.errors import DataError
from lifestream.hmm.order import Route, Segment, arrange
from lifestream.hmm.stream import CHUNK_ROWS, SAMPLE_ROWS, Chunk
from lifestream.pipeline.moments.spans import Span, length
from lifestream_storage.batch import Labels
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import Shard
from lifestream_storage.levels import Levels
from lifestream_storage.messages import Message, Option

SequenceSource = Literal["column", "file", "state"]

SPAN_ROWS = 1 << 20
"""Rows are sorted by time within this many, and spans are then ordered as wholes."""
_SPAN_VALUES = 1 << 21
"""Wide spans hold fewer rows."""
_SAMPLED_SPANS = 8
_LEAST_TASK_ROWS = 50_000
_MOST_THREADS = 4
"""So that a process stays under 1 GB on a machine of any size."""
_TASK_BYTES = 170_000_000
"""A span being sorted, and a few arrays of counts."""

T = TypeVar("T")


def key(span: Span) -> str:
    """Return a name that is the same for as long as the rows are, since folders never change."""
    return f"{span.shard.folders['rows']}:{span.start}"


def span_rows(channels: int) -> int:
    return min(SPAN_ROWS, max(_SPAN_VALUES // channels, 1024))


def spans_of(shards: Sequence[Shard], channels: int) -> list[Span]:
    """Cut the shards evenly, so that none ends in a sliver."""
    spans = []
    for shard in shards:
        size = -(-shard.rows // -(-shard.rows // span_rows(channels)))
        starts = range(0, shard.rows, size)
        spans += [Span(shard, start, min(start + size, shard.rows)) for start in starts]
    return spans


def partitions(spans: Sequence[Span], compute: Compute) -> list[slice]:
    """Cut a list of spans into runs of about equal rows, each of which is worth a task."""
    slots = compute.slots(_TASK_BYTES)
    most = 2 * slots if compute.cluster else min(slots, _MOST_THREADS)
    count = min(most, -(-length(spans) // _LEAST_TASK_ROWS))
    before = np.cumsum([0, *(span.stop - span.start for span in spans)])
    edges = np.unique(np.searchsorted(before, np.linspace(0, before[-1], count + 1)))
    return [slice(first, last) for first, last in pairwise(edges.tolist())]


def total(
    compute: Compute, label: str, task: Callable[[Stream], T], streams: Sequence[Stream]
) -> T:
    """Run `task` on each stream, on Dask, and add up the results."""
    with compute.progress(label, sum(stream.rows for stream in streams)) as advance:
        totals: list[T] = compute.reduce(
            task, [streams], merge=add, need=_TASK_BYTES, advance=advance, size=attrgetter("rows")
        )
    return totals[0]


@dataclass(frozen=True)
class Channel:
    """How to read some columns as sequences in time."""

    repository: Repository
    places: tuple[int, ...]
    """Of the columns, among the features."""
    sequence_from: SequenceSource
    timed: bool
    """If not, rows are in the order of their files, and of the rows within each."""
    max_gap: float = float("inf")
    """In the units of the stored times."""

    def read(self, span: Span) -> list[Segment]:
        """Return one segment for each sequence in the span."""
        # Regimes that were assigned later must not cut the series that they were found in.
        shard = span.shard.as_ingested
        reader = ShardReader(self.repository, shard)
        values = np.empty((span.stop - span.start, len(self.places)))
        size = reader.features.layout.chunk_rows
        for edge in range(span.start - span.start % size, span.stop, size):
            start, stop = max(edge, span.start), min(edge + size, span.stop)
            rows = reader.features.read(start, stop)
            values[start - span.start : stop - span.start] = rows[:, self.places]
        if self.timed:
            time = reader.column("time", span.start, span.stop)
            time = time.view(np.int64) if time.dtype.kind == "M" else time
        else:
            time = ((shard.place or shard.number) << 40) + np.arange(span.start, span.stop)
        labels = self._sequences(reader, span)
        tick(len(values))
        return arrange(values, time, labels.codes, labels.names, self.max_gap)

    def levels(self, shards: Iterable[Shard]) -> Levels:
        """Return the symbols that these shards have, for each channel that holds any."""
        levels: dict[int, list[str]] = {}
        for shard in shards:
            for place, names in ShardReader(self.repository, shard.as_ingested).levels.items():
                if place in self.places:
                    levels.setdefault(self.places.index(place), []).extend(names)
        return levels

    def holds_dates(self, shard: Shard) -> bool:
        """Say whether times are nanoseconds since 1970, and not plain numbers."""
        return (
            self.timed
            and ShardReader(self.repository, shard).column("time", 0, 0).dtype.kind == "M"
        )

    def _sequences(self, reader: ShardReader, span: Span) -> Labels:
        one = np.zeros(span.stop - span.start, np.int32)
        if self.sequence_from == "file":
            return Labels(one, (str(span.shard.number),))
        part = "state" if self.sequence_from == "state" else "sequence"
        return reader.column(part, span.start, span.stop) or Labels(one, ("",))


@dataclass(frozen=True, kw_only=True)
class Placed(Chunk):
    """A chunk that knows where its rows are kept."""

    span: Span
    rows: NDArray[np.intp]
    """Within the shard."""
    time: NDArray[Any]


@dataclass(frozen=True)
class Stream:
    """Spans as chunks, forwards or backwards, with one span in memory at a time."""

    channel: Channel
    spans: Sequence[Span]
    fresh: Set[tuple[str, str]] = frozenset()
    """The span's key and the sequence of each segment that starts afresh."""

    @property
    def rows(self) -> int:
        return length(self.spans)

    def __iter__(self) -> Iterator[Placed]:
        for span in self.spans:
            yield from self._chunks(span)

    def __reversed__(self) -> Iterator[Placed]:
        for span in reversed(self.spans):
            yield from reversed(list(self._chunks(span)))

    def _chunks(self, span: Span) -> Iterator[Placed]:
        for segment in self.channel.read(span):
            name = segment.chunk.sequence
            chunk = segment.chunk.opened((key(span), name) in self.fresh)
            for row in range(0, len(chunk), CHUNK_ROWS):
                part = slice(row, row + CHUNK_ROWS)
                rows, time = span.start + segment.rows[part], segment.time[part]
                yield Placed(
                    chunk.values[part], chunk.starts[part], name, span=span, rows=rows, time=time
                )


def sampled(spans: Sequence[Span], channels: int) -> list[int]:
    """Pick enough spans at random to stand for them all, which in a small store is every one."""
    picked: list[int] = []
    rows, least = 0, _SAMPLED_SPANS * min(span_rows(1) // span_rows(channels), 8)
    for index in np.random.default_rng(0).permutation(len(spans)).tolist():
        if rows >= SAMPLE_ROWS and len(picked) >= least:
            break
        picked.append(index)
        rows += spans[index].stop - spans[index].start
    return sorted(picked)


@dataclass(frozen=True)
class Timeline:
    """Spans are known by their places in `spans`."""

    channel: Channel
    spans: Sequence[Span]
    route: Route

    def __post_init__(self) -> None:
        for before, after, share in self.route.overlaps:
            if share > 0.5 and (shard := self.spans[after].shard) is self.spans[before].shard:
                raise DataError(
                    Message(
                        f"The rows of {shard.label} are too far out of time order: they can be "
                        f"sorted only about {span_rows(len(self.channel.places)):,} at a time. "
                        "Sort the file by time and replace the shard. If it holds several series, "
                        "ingest it with ",
                        Option("sequence_column"),
                        ".",
                    )
                )

    @property
    def shards(self) -> list[Shard]:
        return list({span.shard.number: span.shard for span in self.spans}.values())

    def within(self, shards: Collection[Shard]) -> set[int]:
        """Return the spans of these shards."""
        numbers = {shard.number for shard in shards}
        return {index for index, span in enumerate(self.spans) if span.shard.number in numbers}

    def ordered(self, chosen: Collection[int] | None = None) -> list[int]:
        """Return these spans, or all, in the order of the route."""
        wanted = range(len(self.spans)) if chosen is None else set(chosen)
        return [index for index in self.route.order if index in wanted]

    def stream(self, chosen: Collection[int] | None = None) -> Stream:
        """Return these spans, or all, as a stream. A span that is left out leaves a gap."""
        order = self.ordered(chosen)
        fresh = {(key(self.spans[index]), name) for index, name in self.route.fresh(order)}
        return Stream(self.channel, [self.spans[index] for index in order], fresh)
