"""A series' statistic: counted on Dask, kept in the store, and extended by new shards.

Each span is counted on its own. The few triples that lie across spans are counted from the spans'
ends whenever they are needed, so a late shard can fall anywhere in time. Pairs across spans are
left to the model's sample.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import islice
from operator import add
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lifestream.compute.runner import Compute
from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.core.wording import listed
from lifestream.hmm.counts import Counts, Partition, pilot_rows, place_cells
from lifestream.hmm.order import Outline, longest_usual_step, route
from lifestream.hmm.stream import Chunk, Flags
from lifestream.pipeline.context import Context
from lifestream.pipeline.hmm.models import Columns, Ordering, model_key, places_of
from lifestream.pipeline.hmm.timeline import (
    Channel,
    Stream,
    Timeline,
    key,
    partitions,
    sampled,
    spans_of,
    total,
)
from lifestream.pipeline.moments.spans import Span, length
from lifestream.pipeline.records.row_status import require_unchanged
from lifestream.pipeline.records.tables import HMM_STATISTICS, HMMStatisticRecord
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue, Change, combine
from lifestream_storage.format.codec import to_json
from lifestream_storage.format.shards import SHARDS, Shard
from lifestream_storage.format.sweep import sweep_superseded
from lifestream_storage.messages import Message, Option

_MANY_GAPS = 0.05
_PILOT_STRETCH = 1024
MAX_SEGMENTS = 500_000
"""Every sequence in every span has an outline in memory, of about 700 bytes."""


@dataclass(frozen=True)
class OrderCounts:
    """Counts of rows, each within its own span."""

    rows: int = 0
    outside: int = 0
    unordered: int = 0
    repeated: int = 0
    gaps: int = 0

    def __add__(self, other: OrderCounts) -> OrderCounts:
        return OrderCounts(*map(add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class Statistic:
    """What is known of some spans without reading them again. Statistics merge with `+`."""

    inside: Counts
    """Of what lies within one span."""
    outlines: dict[str, list[Outline]]
    """By the span's key."""
    counts: OrderCounts
    max_gap: float

    def __add__(self, other: Statistic) -> Statistic:
        outlines = self.outlines | other.outlines
        _check_segments(sum(map(len, outlines.values())))
        return Statistic(
            self.inside + other.inside, outlines, self.counts + other.counts, self.max_gap
        )

    def timeline(self, channel: Channel, spans: Sequence[Span]) -> Timeline:
        """Join up the spans, which must be those that were counted."""
        way = route([self.outlines[key(span)] for span in spans], self.max_gap)
        return Timeline(replace(channel, max_gap=self.max_gap), spans, way)

    def whole(self, timeline: Timeline) -> Counts:
        """Return the counts with the triples that lie across spans, if one channel is modelled."""
        if len(timeline.channel.places) > 1:
            return self.inside
        seams = Counts.of(self.inside.cells, timeline.route.seams(), len(timeline.spans))
        return self.inside.with_triples(seams)


@dataclass(frozen=True, eq=False)
class StoredStatistic:
    """A `Statistic`, with its outlines as arrays."""

    stored_as: ClassVar = "hmm statistic"

    inside: Counts
    tally: OrderCounts
    max_gap: float
    span_key: NDArray[np.object_] = axes("span")
    pieces: NDArray[np.int64] = axes("span")
    """How many segments each span has."""
    sequence: NDArray[np.object_] = axes("segment")
    rows: NDArray[np.int64] = axes("segment")
    times: NDArray[Any] = axes("segment", "side")
    end_values: Array = axes("end")
    end_starts: Flags = axes("end")

    @classmethod
    def of(cls, statistic: Statistic) -> StoredStatistic:
        segments = [outline for outlines in statistic.outlines.values() for outline in outlines]
        return cls(
            statistic.inside,
            statistic.counts,
            statistic.max_gap,
            np.array(list(statistic.outlines), dtype=object),
            np.array([len(outlines) for outlines in statistic.outlines.values()]),
            np.array([segment.ends.sequence for segment in segments], dtype=object),
            np.array([segment.rows for segment in segments]),
            np.array([(segment.first, segment.last) for segment in segments]),
            np.concatenate([segment.ends.values[:, 0] for segment in segments]),
            np.concatenate([segment.ends.starts for segment in segments]),
        )

    def unpacked(self) -> Statistic:
        ends, at, segments = Chunk(self.end_values[:, None], self.end_starts), 0, []
        columns = self.sequence.tolist(), self.rows.tolist(), self.times.tolist()
        for name, rows, times in zip(*columns, strict=True):
            size = rows if rows <= 2 else 4
            segments.append(Outline(replace(ends[at : at + size], sequence=name), rows, *times))
            at += size
        remaining, spans = iter(segments), zip(self.span_key, self.pieces, strict=True)
        outlines = {name: list(islice(remaining, size)) for name, size in spans}
        return Statistic(self.inside, outlines, self.tally, self.max_gap)


def pilot(channel: Channel, spans: Sequence[Span], compute: Compute) -> tuple[Partition, float]:
    """Place the cells, and find the longest step in time that is not a gap, from a sample."""
    sample = [spans[index] for index in sampled(spans, len(channel.places))]
    streams = [Stream(channel, sample[partition]) for partition in partitions(sample, compute)]
    task = partial(_sample, pilot_rows(len(channel.places)) / length(sample))
    values, steps = zip(*total(compute, "Placing cells", task, streams), strict=True)
    max_gap = longest_usual_step(np.concatenate(steps)) if channel.timed else math.inf
    levels = channel.levels({span.shard.number: span.shard for span in sample}.values())
    return place_cells(np.concatenate(values), levels), max_gap


def count(channel: Channel, cells: Partition, spans: Sequence[Span], compute: Compute) -> Statistic:
    """Read each span once."""
    streams = [Stream(channel, spans[partition]) for partition in partitions(spans, compute)]
    return total(compute, "Counting", partial(_count, cells), streams)


def _sample(share: float, stream: Stream) -> list[tuple[Array, Array]]:
    samples = []
    for span in stream.spans:
        segments, rows = stream.channel.read(span), math.ceil(share * (span.stop - span.start))
        values = np.concatenate([segment.chunk.values for segment in segments])
        steps = np.concatenate([np.diff(segment.time) for segment in segments])
        samples.append((_stretches(values, rows), _stretches(steps, rows)))
    return samples


def _stretches(values: Array, rows: int) -> Array:
    """Return about this many rows, in evenly spaced stretches."""
    if len(values) <= rows:
        return values
    period = -(-len(values) // -(-rows // _PILOT_STRETCH))
    return values[np.arange(len(values)) % period < period * rows / len(values)]


def _count(cells: Partition, stream: Stream) -> Statistic:
    outlines: dict[str, list[Outline]] = {}
    counts, seen = OrderCounts(), 0

    def chunks() -> Iterator[Chunk]:
        nonlocal counts, seen
        for span in stream.spans:
            segments = stream.channel.read(span)
            _check_segments(seen := seen + len(segments))
            outlines[key(span)] = [segment.outline for segment in segments]
            for segment in segments:
                chunk, outside = segment.chunk, cells.count_outside(segment.chunk.values)
                gaps = int(np.count_nonzero(chunk.starts))
                counts += OrderCounts(
                    len(chunk), outside, segment.unordered, segment.repeated, gaps
                )
                yield from replace(chunk.opened(True), sequence="").split()

    inside = Counts.of(cells, chunks(), stream.rows)
    return Statistic(inside, outlines, counts, stream.channel.max_gap)


def _check_segments(segments: int) -> None:
    if segments > MAX_SEGMENTS:
        raise DataError(
            Message(
                f"The shards hold more than {MAX_SEGMENTS:,} separate segments of "
                "sequences, which is the limit. Name a coarser ",
                Option("sequence_column"),
                ", or keep each sequence in fewer files.",
            )
        )


@dataclass(frozen=True)
class UpdatedStatistic:
    """A statistic that covers every row of one catalogue."""

    catalogue: Catalogue
    key: str
    ordering: Ordering
    statistic: Statistic
    timeline: Timeline
    counted: int
    """The rows that the stored statistic did not cover."""

    @property
    def last_shard(self) -> int:
        return self.timeline.spans[-1].shard.number

    def commit(
        self, context: Context, folders: Sequence[str], decide: Callable[[Catalogue], Change]
    ) -> Catalogue:
        """Keep the statistic together with `decide`'s change, unless the rows have changed."""
        repository, kept = context.repository, Change()
        if self.counted:
            path = repository.save("triples", StoredStatistic.of(self.statistic))
            record = HMMStatisticRecord(
                ordering=to_json(self.ordering),
                timed=self.timeline.channel.timed,
                last_shard=self.last_shard,
                folders={"statistic": path},
            )
            kept, folders = HMM_STATISTICS.put(self.key, record), [*folders, path]

        def checked(now: Catalogue) -> Change:
            require_unchanged(self.catalogue, now, (s.number for s in self.timeline.shards))
            return combine(kept, decide(now))

        sweep_superseded(repository, grace=0)  # such as the statistic that the last call replaced
        return repository.commit(checked, folders)


def update_statistic(
    context: Context,
    catalogue: Catalogue,
    columns: Columns,
    ordering: Ordering,
    recount: bool = False,
) -> UpdatedStatistic:
    """Read only the rows that the stored statistic lacks. Nothing is written."""
    shards = [shard for shard in catalogue[SHARDS].values() if shard.has_rows]
    if not shards:
        raise InputError(
            "The store holds no rows, and summaries do not keep their order. Ingest the files."
        )
    spans, timed = spans_of(shards, len(columns)), all_timed(shards)
    name, places = model_key(columns), places_of(catalogue, columns)
    channel = Channel(context.repository, places, ordering.sequence_from, timed)
    record, statistic, new = catalogue[HMM_STATISTICS].get(name), None, spans
    if record and not recount and (record.ordering, record.timed) == (to_json(ordering), timed):
        stored = context.repository.load(record.folders["statistic"], StoredStatistic).unpacked()
        unseen = [span for span in spans if key(span) not in stored.outlines]
        # A shard that was stored afresh has other keys. Cells freeze only after a full pilot.
        intact = len(stored.outlines) + len(unseen) == len(spans)
        if intact and (not unseen or stored.counts.rows >= pilot_rows(len(columns))):
            statistic, new = stored, unseen
    if statistic is None:
        cells, max_gap = pilot(channel, spans, context.compute)
        if timed and ordering.max_gap is not None:
            max_gap = ordering.max_gap * (1e9 if channel.holds_dates(shards[0]) else 1)
        statistic = count(replace(channel, max_gap=max_gap), cells, spans, context.compute)
    elif new:
        channel = replace(channel, max_gap=statistic.max_gap)
        statistic += count(channel, statistic.inside.cells, new, context.compute)
    timeline = statistic.timeline(channel, spans)
    return UpdatedStatistic(catalogue, name, ordering, statistic, timeline, length(new))


def all_timed(shards: Sequence[Shard]) -> bool:
    return all(shard.time_range is not None for shard in shards)


def order_notes(statistic: Statistic, timeline: Timeline) -> list[str]:
    """Say how rows that were not one plain series have been treated."""
    counts, way, shards = statistic.counts, timeline.route, timeline.shards
    several = Message(
        " If several series are mixed, give ",
        Option("sequence_from"),
        ", or ",
        Option("sequence_column"),
        " to `ingest`.",
    )
    notes = []
    if not timeline.channel.timed:
        untimed = [shard.label for shard in shards if shard.time_range is None]
        if len(untimed) < len(shards):
            notes.append(f"{listed(untimed, 3)} had no time, so all rows are taken in file order.")
        if any(shard.dropped or shard.forgotten for shard in shards):
            notes.append(
                "Rows were dropped or forgotten. With no time column their places are unknown, so "
                "the rows on either side are taken as consecutive."
            )
    if counts.unordered:
        notes.append(
            f"Rows were sorted by time, which ran backwards at {counts.unordered:,} places."
        )
    if counts.repeated:
        notes.append(
            Message(f"{counts.repeated:,} rows repeat a time, and keep their file order.", several)
        )
    pairs = [[timeline.spans[index].shard for index in overlap[:2]] for overlap in way.overlaps]
    if apart := [(one, other) for one, other in pairs if one is not other]:
        one, other = apart[0]
        notes.append(
            Message(
                f"Shards overlap in time at {len(apart):,} places, such as {one.label} and "
                f"{other.label}. Their rows are not merged: each is its own run.",
                several,
            )
        )
    if (gaps := counts.gaps + way.gaps) > _MANY_GAPS * counts.rows:
        notes.append(
            Message(
                f"The series starts afresh at {gaps:,} gaps in time, in {counts.rows:,} "
                "rows. If such steps are normal, fit with a longer ",
                Option("max_gap"),
                ".",
            )
        )
    return notes
