"""Dividing stored rows evenly among tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lifestream_storage.format.shards import Shard


class Span(NamedTuple):
    shard: Shard
    start: int
    stop: int


def divide(shards: Sequence[Shard], count: int) -> list[list[Span]]:
    """All the rows, in order, in at most `count` partitions of equal length."""
    length = -(-sum(shard.rows for shard in shards) // count)
    partitions: list[list[Span]] = []
    room = 0
    for shard in shards:
        start = 0
        while start < shard.rows:
            if not room:
                partitions.append([])
                room = length
            stop = min(start + room, shard.rows)
            partitions[-1].append(Span(shard, start, stop))
            start, room = stop, room - (stop - start)
    return partitions


def length(partition: Sequence[Span]) -> int:
    return sum(span.stop - span.start for span in partition)
