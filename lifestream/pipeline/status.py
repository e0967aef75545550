"""What a store holds, from its catalogue alone: no shard is opened."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from lifestream.core.wording import natural
from lifestream.pipeline.context import Context, Result
from lifestream.pipeline.models.results import ModelVersion
from lifestream.pipeline.models.versions import versions
from lifestream.pipeline.records import row_status, schema
from lifestream.pipeline.records.tables import HMM_MODELS, WAITING
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.shards import SHARDS


@dataclass(frozen=True)
class StateStatus:
    rows: int
    shards: int
    learned: int
    """The rows that the current model learned from."""
    unchecked: int
    """The rows that await a verdict."""
    drifted: int
    """The rows that a fit leaves out, until they are accepted or forgotten."""
    labelled: int
    """The rows that have their labels."""


@dataclass(frozen=True)
class ShardStatus:
    number: int
    source: str | None
    rows: int
    n_states: int
    dropped: int
    has_rows: bool
    """False if only its moments were ingested."""
    ingested: str


@dataclass(frozen=True)
class Status(Result):
    location: str
    commit: int
    rows: int
    features: int
    roles: dict[str, Any]
    """How new files are read unless the caller says otherwise."""
    model: ModelVersion | None
    """The current one."""
    hidden_models: tuple[str, ...]
    """The columns that have a hidden-state model."""
    waiting_labels: int
    """The labels whose rows have not come."""
    states: dict[str, StateStatus] = field(repr=False)
    shards: tuple[ShardStatus, ...] = field(repr=False)


def status(context: Context) -> Status:
    """The store's states, shards and current model."""
    return status_at(context.repository.location, context.repository.read())


def status_at(location: str, catalogue: Catalogue) -> Status:
    shards, model = catalogue[SHARDS], row_status.current_model(catalogue)
    learned = row_status.learned(catalogue, model) if model else {}
    unchecked = row_status.unchecked(catalogue, model) if model else {}
    held = row_status.held(catalogue)
    states = {
        state: StateStatus(
            row_status.count_rows(catalogue, state, numbers),
            len(numbers),
            row_status.count_rows(catalogue, state, learned.get(state, ())),
            row_status.count_rows(catalogue, state, unchecked.get(state, ())),
            row_status.count_rows(catalogue, state, held.get(state, ())),
            row_status.count_rows(catalogue, state, numbers, only_labelled=True),
        )
        for state, numbers in sorted(
            row_status.everything(catalogue).items(), key=lambda item: natural(item[0])
        )
    }
    roles = dict(vars(schema.roles_of(catalogue)))
    del roles["state"], roles["roles_from"], roles["classes"], roles["label_names"]
    return Status(
        location=location,
        commit=catalogue.version,
        rows=sum(shard.rows for shard in shards.values()),
        features=len(roles.pop("features")),
        roles=roles,
        model=next((version for version in versions(catalogue) if version.current), None),
        hidden_models=tuple(catalogue[HMM_MODELS]),
        waiting_labels=sum(record.size for record in catalogue[WAITING].values()),
        states=states,
        shards=tuple(
            ShardStatus(
                s.number, s.source, s.rows, len(s.states), s.dropped, s.has_rows, s.ingested
            )
            for s in shards.values()
        ),
    )
