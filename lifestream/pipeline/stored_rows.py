"""One pass over some states' stored rows, in parallel, of which only a sum comes back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Protocol, TypeVar

from lifestream.core.states import Summary
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.cache import read_summary
from lifestream.pipeline.moments.spans import Span, divide, length
from lifestream.pipeline.streaming import ticked
from lifestream_storage.batch import Batch
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import Shard

T = TypeVar("T")
Piece = TypeVar("Piece", covariant=True)

_FEWEST_ROWS, _MOST_ROWS = 2**15, 2**21
"""The rows that are worth a task, and the most that a lost worker should cost."""


class Cutter(Protocol[Piece]):
    """Turns what a store holds into the pieces that a method learns from. It must pickle."""

    def of_batch(self, batch: Batch, states: Collection[str]) -> Iterable[Piece]:
        """Of the rows of these states. The batch may hold others too."""

    def of_summary(self, state: str, summary: Summary) -> Iterable[Piece]:
        """Of stand-ins for rows that the store holds only as moments."""


def total_over(
    context: Context,
    shards: Mapping[int, Shard],
    rows: Mapping[str, Sequence[int]],
    cutter: Cutter[Piece],
    term: Callable[[Iterator[Piece]], T],
    *,
    need: int,
    title: str,
) -> T:
    """The sum of `term` over a division of each state's `rows`. A task takes `need` bytes."""
    wanted: dict[int, dict[str, None]] = {}
    for state, numbers in rows.items():
        for number in numbers:
            wanted.setdefault(number, {})[state] = None
    if not wanted:
        return term(iter(()))
    compute, chosen = context.compute, [shards[number] for number in sorted(wanted)]
    size = sum(shard.rows for shard in chosen)
    count = min(compute.slots(need), max(size // _FEWEST_ROWS, 1))
    partitions = divide(chosen, max(count, size // _MOST_ROWS) if compute.cluster else count)
    task = partial(_term_of, context.repository, wanted, cutter, term)
    with compute.progress(title, size) as advance:
        return compute.reduce(task, [partitions], need=need, advance=advance, size=length)[0]


def _term_of(
    repository: Repository,
    wanted: Mapping[int, Collection[str]],
    cutter: Cutter[Piece],
    term: Callable[[Iterator[Piece]], T],
    partition: Sequence[Span],
) -> T:
    def pieces() -> Iterator[Piece]:
        for shard, start, stop in partition:
            states = wanted[shard.number]
            if shard.has_rows:
                only = None if len(states) == len(shard.states) else states
                reader = ShardReader(repository, shard, any_order=True)
                for batch in ticked(reader.batches(start, stop, states=only)):
                    yield from cutter.of_batch(batch, states)
            elif not start:
                for state in states:
                    summary = read_summary(repository, [shard.folders[f"summary:{state}"]])
                    yield from cutter.of_summary(state, summary)

    return term(pieces())
