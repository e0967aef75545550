"""A series' statistic: counted on Dask, kept in the store, and extended by new shards.

Each span is counted on its own. The few triples that lie across spans are counted from the spans'
ends whenever they are needed, so a late shard can fall anywhere in time. Several
channels have pairs in place of triples, and leave those across spans to the model's sample.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import partial
from operator import add

import numpy as np

from lifestream.compute.runner import Compute
from lifestream.core.errors import DataError
from lifestream.hmm.cells import CellMap, pilot_sample
from lifestream.hmm.channels.quantiser import Quantiser, pilot_rows
from lifestream.hmm.chunks import Chunk, Floats
from lifestream.hmm.order import Outline, longest_usual_step, route
from lifestream.hmm.regimes.pairs import Pairs
from lifestream.hmm.triples import Triples
from lifestream.pipeline.hmm.channel import Channel, SequenceSource, Stream, key, partitions, total
from lifestream.pipeline.hmm.timeline import Timeline, sampled
from lifestream.pipeline.moments.spans import Span, length
from lifestream_storage.format.codec import Arrays, from_json, to_json
from lifestream_storage.format.folder import Folder, FolderWriter
from lifestream_storage.messages import Message, Option

Map = CellMap | Quantiser

_PILOT_STRETCH = 1024
MAX_SEGMENTS = 500_000
"""Every sequence in every span has an outline in memory, of about 700 bytes."""


@dataclass(frozen=True)
class Ordering:
    """How rows fall into unbroken series. `HMMOptions` describes and checks each field."""

    sequence_from: SequenceSource = "column"
    max_gap: float | None = None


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

    inside: Triples | Pairs[Quantiser]
    """The triples or pairs that lie within one span."""
    outlines: dict[str, list[Outline]]
    """By the span's key."""
    counts: OrderCounts
    max_gap: float

    def __add__(self, other: Statistic) -> Statistic:
        outlines = self.outlines | other.outlines
        _check_segments(sum(map(len, outlines.values())))
        inside = add(self.inside, other.inside)
        return Statistic(inside, outlines, self.counts + other.counts, self.max_gap)

    def timeline(self, channel: Channel, spans: Sequence[Span]) -> Timeline:
        """Join up the spans, which must be those that were counted."""
        way = route([self.outlines[key(span)] for span in spans], self.max_gap)
        return Timeline(replace(channel, max_gap=self.max_gap), spans, way)

    def whole(self, timeline: Timeline) -> Triples | Pairs[Quantiser]:
        """Return what a fit needs: every triple of the stream, or the pairs."""
        if isinstance(self.inside, Pairs):
            return self.inside
        seams = timeline.route.seams()
        return self.inside + Triples.count(self.inside.cells, seams, len(timeline.spans))

    def write(self, folder: FolderWriter) -> None:
        segments = [outline for outlines in self.outlines.values() for outline in outlines]
        folder.values.update(
            tally=asdict(self.counts), max_gap=self.max_gap if self.max_gap < math.inf else None
        )
        arrays: Arrays = {
            "span_key": (("span",), np.array(list(self.outlines), dtype=object)),
            "pieces": (("span",), np.array([len(found) for found in self.outlines.values()])),
            "sequence": (("segment",), np.array([p.ends.sequence for p in segments], dtype=object)),
            "rows": (("segment",), np.array([p.rows for p in segments])),
            "times": (("segment", "side"), np.array([(p.first, p.last) for p in segments])),
            "end_values": (("end",), np.concatenate([p.ends.values for p in segments])),
            "end_starts": (("end",), np.concatenate([p.ends.starts for p in segments])),
        }
        if isinstance(self.inside, Pairs):
            folder.values["cells"] = to_json(self.inside.cells, arrays)
            arrays["singles"] = ("cell",), self.inside.singles
            arrays["pairs"] = ("scale", "cell", "earlier_cell"), self.inside.counts
        else:
            keys, counts = self.inside.sparse()
            arrays["edges"] = ("edge",), self.inside.cells.edges
            arrays |= {"position": (("triple",), keys), "count": (("triple",), counts)}
        for name, (dims, array) in arrays.items():
            folder.append(name, dims, array)

    @classmethod
    def read(cls, folder: Folder) -> Statistic:
        def segments() -> Iterator[Outline]:
            ends, at = Chunk(folder["end_values"], folder["end_starts"]), 0
            columns = (folder[name].tolist() for name in ("sequence", "rows", "times"))
            for name, rows, times in zip(*columns, strict=True):
                size = rows if rows <= 2 else 4
                yield Outline(replace(ends[at : at + size], sequence=name), rows, *times)
                at += size

        inside: Triples | Pairs[Quantiser]
        if "cells" in folder.values:
            cells = from_json(
                Quantiser, folder.values["cells"] | {n: folder[n] for n in folder.arrays}
            )
            inside = Pairs(cells, folder["singles"], folder["pairs"])
        else:
            edges = CellMap(folder["edges"])
            inside = Triples.from_sparse(edges, folder["position"], folder["count"])
        found = segments()
        return cls(
            inside,
            {
                name: [next(found) for _ in range(size)]
                for name, size in zip(folder["span_key"], folder["pieces"], strict=True)
            },
            OrderCounts(**folder.values["tally"]),
            folder.values["max_gap"] or math.inf,
        )


def pilot(channel: Channel, spans: Sequence[Span], compute: Compute) -> tuple[Map, float]:
    """Place the cells, and find the longest step in time that is not a gap, from a sample."""
    sample = [spans[index] for index in sampled(spans, len(channel.places))]
    streams = [Stream(channel, sample[partition]) for partition in partitions(sample, compute)]
    task = partial(_sample, pilot_rows(len(channel.places)) / length(sample))
    values, steps = zip(*total(compute, "Placing cells", task, streams), strict=True)
    max_gap = longest_usual_step(np.concatenate(steps)) if channel.timed else math.inf
    kind = Quantiser if len(channel.places) > 1 else CellMap
    return kind.from_pilot(np.concatenate(values)), max_gap


def count(channel: Channel, cells: Map, spans: Sequence[Span], compute: Compute) -> Statistic:
    """Read each span once."""
    streams = [Stream(channel, spans[partition]) for partition in partitions(spans, compute)]
    return total(compute, "Counting", partial(_count, cells), streams)


def _sample(share: float, stream: Stream) -> list[tuple[Floats, Floats]]:
    samples = []
    for span in stream.spans:
        segments, rows = stream.channel.read(span), math.ceil(share * (span.stop - span.start))
        values = np.concatenate([segment.chunk.values for segment in segments])
        steps = np.concatenate([np.diff(segment.time) for segment in segments])
        kept = pilot_sample(values, rows) if values.ndim == 1 else _stretches(values, rows)
        samples.append((kept, pilot_sample(steps, rows)))
    return samples


def _stretches(values: Floats, rows: int) -> Floats:
    """Return about this many rows, in evenly spaced stretches."""
    period = -(-len(values) // -(-rows // _PILOT_STRETCH))
    return values[np.arange(len(values)) % period < period * rows / len(values)]


def _count(cells: Map, stream: Stream) -> Statistic:
    outlines: dict[str, list[Outline]] = {}
    counts, segments = OrderCounts(), 0

    def chunks() -> Iterator[Chunk]:
        nonlocal counts, segments
        for span in stream.spans:
            found = stream.channel.read(span)
            _check_segments(segments := segments + len(found))
            outlines[key(span)] = [segment.outline for segment in found]
            for segment in found:
                chunk, outside = segment.chunk, cells.count_outside(segment.chunk.values)
                gaps = int(np.count_nonzero(chunk.starts))
                counts += OrderCounts(
                    len(chunk), outside, segment.unordered, segment.repeated, gaps
                )
                yield from replace(chunk.opened(True), sequence="").split()

    inside = (
        Triples.count(cells, chunks(), stream.rows)
        if isinstance(cells, CellMap)
        else Pairs.count(cells, chunks())
    )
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
