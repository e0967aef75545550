"""A store's hidden-state models, each with the end of its series."""

from __future__ import annotations

from collections.abc import Reversible
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from lifestream.hmm.filtering import Model
from lifestream.hmm.model import JointModel
from lifestream.hmm.regimes import Regime
from lifestream.hmm.stream import Chunk, last_rows
from lifestream.pipeline.hmm.models import Columns, Current, Named, places_of
from lifestream.pipeline.hmm.statistic import all_timed
from lifestream.pipeline.hmm.timeline import Channel, span_rows
from lifestream.pipeline.moments.spans import Span
from lifestream.pipeline.records.tables import HMM_CHECKS
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

SHOWN_ROWS = 600
_READ_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class Hidden:
    column: str
    """The model's name."""
    columns: Columns
    model: Model
    """The one that tags, if any does."""
    regimes: tuple[Regime, ...]
    recent: Chunk | None
    """The end of the longest sequence among the last file's last rows."""
    checks: list[dict[str, Any]]
    """Of this version of the model, oldest first."""
    notes: list[str]

    @property
    def names(self) -> list[str]:
        return [regime.name for regime in self.regimes]


def load_hidden(repository: Repository, catalogue: Catalogue, column: Named) -> Hidden:
    current = Current.of(repository, catalogue, column)
    learned, recent = current.learned, None
    model = learned.fit.shown
    if shards := [shard for shard in catalogue[SHARDS].values() if shard.has_rows]:
        last = max(shards, key=lambda shard: shard.place or shard.number)
        places = places_of(catalogue, current.columns)
        channel = Channel(repository, places, learned.ordering.sequence_from, all_timed(shards))
        if channel.timed:
            channel = replace(channel, max_gap=learned.max_gap)
        segments = channel.read(
            Span(last, max(last.rows - min(_READ_ROWS, span_rows(len(places))), 0), last.rows)
        )
        chunk = max((segment.chunk for segment in segments), key=len)
        recent = latest(model, [chunk])
    checks = [
        {"time": record.created, **record.result}
        for record in catalogue[HMM_CHECKS].values()
        if (record.result["column"], record.result["version"]) == (current.key, current.version)
    ]
    regimes = learned.described(current.columns)
    return Hidden(current.key, current.columns, model, regimes, recent, checks, current.notes)


def latest(model: Model, chunks: Reversible[Chunk]) -> Chunk | None:
    """Return the rows that are drawn, which for several channels span a few stays."""
    rows = SHOWN_ROWS
    if isinstance(model, JointModel):
        rows = int(min(max(6 * model.memory, rows), _READ_ROWS))
    parts = last_rows(chunks, rows)
    return reduce(Chunk.followed_by, parts) if parts else None
