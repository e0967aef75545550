"""States whose summaries lie in a store. Workers stream over them, and return only sums."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import TypeVar

from lifestream.compute.budget import BASELINE, MB
from lifestream.compute.progress import tick
from lifestream.core.extremes.bounds import Bounds
from lifestream.core.extremes.probe import probe_rows
from lifestream.core.sample import capacity
from lifestream.core.screening import Oddities
from lifestream.core.states import THREADED_WIDTH, Mapped, StatesInMemory, Summary, summed
from lifestream.core.threads import MATRICES_PER_PARTITION
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.cache import read_summary
from lifestream.pipeline.records.schema import columns_of
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

T = TypeVar("T")

_SMALL = 200 * MB
_Partition = Sequence[tuple[str, Sequence[str]]]


def reducer_memory(features: int, validating: bool = False) -> tuple[int, int]:
    """The bytes that one task of the reducer holds, and that the solver holds meanwhile.

    `validating` adds what holding states out takes: each fold's moments, and its predictor.
    """
    matrix = 8 * features**2
    return MATRICES_PER_PARTITION * matrix + 20_000_000, (20 if validating else 9) * matrix


@dataclass(frozen=True)
class StoredStates:
    """The `States` of the mathematics."""

    context: Context
    rows: Mapping[str, int]
    parts: Mapping[str, Sequence[str]]
    """The folders whose summaries add up to each state's."""
    features: int
    bounds: Bounds | None = None
    """By which extreme values were judged."""
    oddities: Oddities = field(default_factory=Oddities)
    held: Mapping[str, Summary] = field(default_factory=dict, repr=False)
    """The summaries that `in_memory_if_small` has loaded."""

    def total(self, term: Callable[[str, Summary], T], *, samples: bool = False) -> T:
        if self.held and self.held.keys() >= self.rows.keys():
            held = StatesInMemory({name: self.held[name] for name in self.rows})
            return (held if samples else Mapped(held, _without_rows)).total(term)
        compute, states = self.context.compute, [(name, self.parts[name]) for name in self.rows]
        memory, beside = reducer_memory(self.features)
        count = min(compute.slots(memory, beside), len(states))
        edges = [len(states) * partition // count for partition in range(count + 1)]
        partitions = [states[start:stop] for start, stop in pairwise(edges)]
        task = partial(_reduce_states, self.context.repository, term, samples)
        with compute.progress("Reducing states", len(states)) as advance:
            totals: list[T] = compute.reduce(
                task, [partitions], need=memory, advance=advance, size=len
            )
        return totals[0]

    def only(self, names: Iterable[str]) -> StoredStates:
        return replace(self, rows={name: self.rows[name] for name in sorted(names)})

    def notes(self, catalogue: Catalogue) -> list[str]:
        """What to say of odd values, which are named by their file, row and column."""

        def place(number: int, row: int) -> str:
            shard = catalogue[SHARDS].get(number)
            name = shard.label if shard else "a file that is kept as moments"
            return f"row {row + 1 + (shard.offset if shard else 0):,} of {name}"

        return self.oddities.notes(columns_of(catalogue), place, ingested=True)


def in_memory_if_small(states: StoredStates) -> StoredStates:
    """Load the summaries if they are small, since reopening them would dominate many passes."""
    lacking = states.rows.keys() - states.held.keys()
    if not (lacking and summaries_held(states.context, states.features, states.rows.values())):
        return states
    return replace(
        states, held={**states.held, **states.only(lacking).total(_itself, samples=True)}
    )


def is_narrow(context: Context, features: int) -> bool:
    """Whether small summaries are always held, as workers would spend their time opening them."""
    return features < THREADED_WIDTH and not context.compute.cluster


def summaries_held(context: Context, features: int, rows: Iterable[int]) -> int:
    """The bytes that `in_memory_if_small` holds for states of these sizes. 0 if it streams them."""
    kept = capacity(features), probe_rows(features)
    size = sum(8 * features * (features + min(n, kept[0]) + min(n, kept[1])) for n in rows)
    return size if size <= min(_SMALL, (context.compute.budget.memory - BASELINE) / 4) else 0


def _without_rows(summary: Summary) -> Summary:
    return Summary(summary.moments, extremes=summary.extremes)


def _itself(name: str, summary: Summary) -> dict[str, Summary]:
    return {name: summary}


def _reduce_states(
    repository: Repository, term: Callable[[str, Summary], T], samples: bool, partition: _Partition
) -> T:
    def visit(name: str, parts: Sequence[str]) -> T:
        tick(1)
        return term(name, read_summary(repository, parts, samples=samples))

    return summed(visit(*state) for state in partition)
