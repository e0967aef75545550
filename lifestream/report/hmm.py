"""A store's hidden-state models, each with the end of its series."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from lifestream.hmm.chunks import Chunk
from lifestream.hmm.explicit import ExplicitModel
from lifestream.hmm.model import Model
from lifestream.pipeline.hmm.channel import Channel
from lifestream.pipeline.hmm.fitting import describe_regimes
from lifestream.pipeline.hmm.models import Current
from lifestream.pipeline.hmm.results import Regime
from lifestream.pipeline.hmm.updating import all_timed
from lifestream.pipeline.moments.spans import Span
from lifestream.pipeline.records.schema import columns_of
from lifestream.pipeline.records.tables import HMM_CHECKS
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

SHOWN_ROWS = 600
_READ_ROWS = 20_000


@dataclass(frozen=True, eq=False)
class Hidden:
    column: str
    model: Model
    regimes: tuple[Regime, ...]
    recent: Chunk | None
    """The end of the longest sequence among the last file's last rows."""
    checks: list[dict[str, Any]]
    """Of this version of the model, oldest first."""
    notes: list[str]


def load_hidden(repository: Repository, catalogue: Catalogue, column: str | None) -> Hidden:
    current = Current.of(repository, catalogue, column)
    learned, recent = current.learned, None
    if shards := [shard for shard in catalogue[SHARDS].values() if shard.has_rows]:
        last = max(shards, key=lambda shard: shard.place or shard.number)
        index = columns_of(catalogue).index(current.column)
        channel = Channel(repository, index, learned.ordering.sequence_from, all_timed(shards))
        if channel.timed:
            channel = replace(channel, max_gap=learned.max_gap)
        segments = channel.read(Span(last, max(last.rows - _READ_ROWS, 0), last.rows))
        chunk = max((segment.chunk for segment in segments), key=len)
        recent = chunk[-SHOWN_ROWS:]
    checks = [
        {"time": record.created, **record.result}
        for record in catalogue[HMM_CHECKS].values()
        if (record.result["column"], record.result["version"]) == (current.column, current.version)
    ]
    model = learned.model
    regimes = describe_regimes(model) if isinstance(model, ExplicitModel) else ()
    return Hidden(current.column, model, regimes, recent, checks, current.notes)
