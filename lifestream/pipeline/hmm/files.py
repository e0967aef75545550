"""Files outside the store, as a timeline. Their columns pass through a scratch store."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from lifestream.compute.runner import Compute
from lifestream.pipeline.context import Context
from lifestream.pipeline.hmm.models import Current, places_of
from lifestream.pipeline.hmm.statistic import all_timed, count, order_notes, update_statistic
from lifestream.pipeline.hmm.timeline import Channel, Timeline, spans_of
from lifestream.pipeline.records.schema import roles_of
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import write_shard
from lifestream_storage.reading import expand, open_tables
from lifestream_storage.roles import Roles
from lifestream_storage.scratch import scratch_folder


@dataclass(frozen=True)
class Files:
    """Paths, globs, URLs or arrays, in order. With none, the store's own rows are meant."""

    sources: Sequence[Any] = ()
    drop_nonfinite: bool = False

    def expanded(self) -> Iterator[Any]:
        for source in self.sources:
            is_path = isinstance(source, str | os.PathLike)
            yield from expand([os.fspath(source)]) if is_path else [source]


@contextmanager
def opened(
    context: Context, catalogue: Catalogue, current: Current, files: Files
) -> Iterator[tuple[Timeline, list[str]]]:
    """Give the rows in the order that the model was fitted with, and notes on reading them."""
    learned, notes = current.learned, current.notes
    if not files.sources:
        yield (
            update_statistic(context, catalogue, current.columns, learned.ordering).timeline,
            notes,
        )
        return
    sequence_from = learned.ordering.sequence_from
    roles = _roles(roles_of(catalogue), with_state=sequence_from == "state")
    places = places_of(catalogue, current.columns)
    with scratch_folder() as scratch:
        repository, shards = Repository(str(scratch)), []
        opening = open_tables(files.expanded(), roles, drop_nonfinite=files.drop_nonfinite)
        for number, (source, table) in enumerate(opening, 1):
            batches = (
                replace(b, features=b.features[:, places], levels={}) for b in table.batches()
            )
            shard, _ = write_shard(repository, current.columns, batches)
            name = source if isinstance(source, str) else None
            shards.append(replace(shard, number=number, source=name, dropped=table.dropped))
            notes += table.notes
        timed, spans = all_timed(shards), spans_of(shards, len(places))
        max_gap = learned.max_gap if timed else float("inf")
        channel = Channel(repository, tuple(range(len(places))), sequence_from, timed, max_gap)
        # A cluster's workers could not see this machine's scratch folder.
        here = Compute(progress=context.compute.progress)
        statistic = count(channel, learned.fit.model.cells, spans, here)
        timeline = statistic.timeline(channel, spans)
        yield timeline, notes + order_notes(statistic, timeline)


def _roles(stored: Roles, with_state: bool) -> Roles:
    """Return the store's roles, less the columns that new files need not have."""
    roles = replace(stored, target=(), target_type=None, exclude=stored.exclude + stored.target)
    if with_state:
        return roles
    unused = stored.state_columns
    return replace(roles, state_column=None, state_from=None, exclude=roles.exclude + unused)
