"""All the spans of a series, joined up in time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from lifestream.core.errors import DataError
from lifestream.hmm.checks.watch import REFERENCE_ROWS
from lifestream.hmm.order import Route
from lifestream.pipeline.hmm.channel import Channel, Stream, key, span_rows
from lifestream.pipeline.moments.spans import Span
from lifestream_storage.format.shards import Shard
from lifestream_storage.messages import Message, Option

_SAMPLED_SPANS = 8


def sampled(spans: Sequence[Span], channels: int = 1) -> list[int]:
    """Pick enough spans at random to stand for them all, which in a small store is every one."""
    picked: list[int] = []
    rows, least = 0, _SAMPLED_SPANS * min(span_rows(1) // span_rows(channels), 8)
    for index in np.random.default_rng(0).permutation(len(spans)).tolist():
        if rows >= REFERENCE_ROWS and len(picked) >= least:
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
