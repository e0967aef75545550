"""The tasks that turn stored rows into stored summaries."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import TypeVar

import numpy as np

from lifestream.compute.progress import tick
from lifestream.core.arrays import Rows
from lifestream.core.states import Summary, summed
from lifestream.core.summarising.kernel import Product
from lifestream.core.summarising.precision import Precision, choose_product
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.basis import FrozenMap
from lifestream.pipeline.moments.cache import SummaryRequest, read_summary
from lifestream.pipeline.moments.spans import Span, length
from lifestream.pipeline.moments.streams import StreamSummariser
from lifestream.pipeline.moments.workplan import MIXED_BLOCK_BYTES, plan_work
from lifestream.pipeline.records.schema import columns_of
from lifestream.pipeline.streaming import ticked
from lifestream_storage.batch import Batch, Labels
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.chunks import CHUNK_BYTES
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS, Shard

T = TypeVar("T")

_PILOT_PLACES = 4


def summarise_requests(
    context: Context,
    catalogue: Catalogue,
    label: str,
    requests: Sequence[SummaryRequest],
    product: Product,
    basis: FrozenMap | None,
    finish: Callable[[Sequence[SummaryRequest], Iterable[Summary]], T],
) -> list[T]:
    """What `finish` makes of each group of requests, and of their summaries.

    A request's summary is that of its parts and its unread rows. `finish` runs on the workers, so
    that no summary travels to the caller.
    """
    repository, compute, columns = context.repository, context.compute, len(columns_of(catalogue))
    width = basis.width if basis else columns
    plan = plan_work(compute, requests, catalogue[SHARDS], columns, width)
    groups = plan.state_groups
    with compute.progress(label, sum(map(length, plan.partitions))) as advance:
        results: list[T] = compute.reduce(
            partial(_summarise_partition, repository, product, basis),
            [[(group.requests, partition) for partition in group.partitions] for group in groups],
            [partial(_finished, repository, finish, group.requests) for group in groups],
            need=plan.task_memory,
            advance=advance,
            size=lambda work: length(work[1]),
        )
    return results


def _summarise_partition(
    repository: Repository,
    product: Product,
    basis: FrozenMap | None,
    work: tuple[Sequence[SummaryRequest], Sequence[Span]],
) -> dict[str, Summary]:
    """The summaries of the requests' unread rows in one partition, by each request's position."""
    requests, partition = work
    owner = {
        (request.state, n): str(i) for i, request in enumerate(requests) for n in request.unread
    }
    feature_map = basis.read(repository) if basis else None
    fences = {key: requests[int(key)].fences for key in owner.values()}
    summariser = StreamSummariser(product, feature_map, fences)
    buffer = np.empty(MIXED_BLOCK_BYTES, np.uint8)
    for shard, start, stop in partition:
        reader, sides = ShardReader(repository, shard, any_order=True), dict[bool, dict[str, str]]()
        for state in shard.states:
            if key := owner.get((state, shard.number)):
                labelled = requests[int(key)].only_labelled or shard.is_labelled(state)
                sides.setdefault(labelled, {})[state] = key
        size = MIXED_BLOCK_BYTES if len(shard.states) > 8 else CHUNK_BYTES
        counts = reader.counts_before(start)
        for labelled, wanted in sides.items():
            only = None if len(wanted) == len(shard.states) else wanted
            before = {key: counts[state] for state, key in wanted.items()}
            batches = reader.batches(start, stop, block_bytes=size, states=only, buffer=buffer)
            summariser.read(_renamed(ticked(batches), wanted, labelled), shard.number, before)
    return summariser.finish().summaries


def _renamed(batches: Iterable[Batch], keys: Mapping[str, str], labelled: bool) -> Iterator[Batch]:
    """One shard's batches, which share their states' names, with these keys for names.

    If `labelled`, rows without a label get no key. Otherwise all rows lose their labels.
    """
    names: tuple[str, ...] = ()
    for batch in batches:
        assert batch.state is not None
        names = names or (*(keys.get(name, "") for name in batch.state.names), "")
        codes = np.where(batch.labelled | (not labelled), batch.state.codes, len(names) - 1)
        yield replace(batch, state=Labels(codes, names), target=batch.target if labelled else None)


def _finished(
    repository: Repository,
    finish: Callable[[Sequence[SummaryRequest], Iterable[Summary]], T],
    requests: Sequence[SummaryRequest],
    read: Mapping[str, Summary],
) -> T:
    def summary(i: int, request: SummaryRequest) -> Summary:
        tick(0)
        parts = [read_summary(repository, request.parts)] if request.parts else []
        return summed([*parts, read[str(i)]] if request.unread else parts)

    return finish(requests, starmap(summary, enumerate(requests)))


def product_for(
    repository: Repository, precision: Precision, columns: int, shards: Sequence[Shard]
) -> Product:
    """The type for these shards' products, judged on rows from several places among them."""
    whole = [Span(shard, 0, shard.rows) for shard in shards]
    ends = np.cumsum([shard.rows for shard in shards])

    def pilot(rows: int) -> Rows:
        each, parts = -(-rows // _PILOT_PLACES), []
        for place in range(_PILOT_PLACES):
            at = place * max(length(whole) - each, 0) // (_PILOT_PLACES - 1)
            stop = at + each
            for index in range(int(np.searchsorted(ends, at, side="right")), len(shards)):
                first = int(ends[index]) - shards[index].rows
                if first >= stop:
                    break
                features = ShardReader(repository, shards[index]).features
                parts.append(features.read(max(at - first, 0), stop - first))
        return np.concatenate(parts)

    dtype = np.result_type(*{shard.dtype for shard in shards})
    return choose_product(precision, dtype, (length(whole), columns), pilot)
