"""The forget step: a state or a shard leaves the store, with all that was derived from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from lifestream.compute.progress import tick
from lifestream.core.wording import listed
from lifestream.pipeline.context import Context
from lifestream.pipeline.ingest.staging import write_all
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.erasures import erase, erasure
from lifestream.pipeline.records.schema import columns_of
from lifestream.pipeline.records.tables import ERASURES, MODELS
from lifestream_storage.batch import Batch
from lifestream_storage.errors import ConflictError, InputError
from lifestream_storage.format.catalogue import Catalogue, Change, Removal, combine
from lifestream_storage.format.chunks import CHUNK_BYTES
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import (
    SHARDS,
    LabelWriter,
    Shard,
    ShardReader,
    removal_of,
    write_shard,
)
from lifestream_storage.messages import Message, Option

_Rewritten = dict[tuple[str, ...], Shard]
"""Shards less a state, by the folders that they were made from."""
_REWRITE_MEMORY = 12 * CHUNK_BYTES


@dataclass(frozen=True)
class Forgotten:
    """What left the store. All is empty if the call only finished one that was interrupted."""

    rows: int = 0
    removed: tuple[int, ...] = ()
    """The shards that are gone."""
    rewritten: tuple[int, ...] = ()
    """The shards that remain, with their other states."""
    stale_models: tuple[int, ...] = ()
    """The models that learned from the rows. They are marked, and still usable."""
    sources: tuple[str, ...] = ()
    """The files that the rows came from, which are left as they are."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def forget(context: Context, *, state: str | None = None, shard: int | None = None) -> Forgotten:
    """Delete a state's or a shard's rows, with their moments and samples. It cannot be undone.

    The next fit equals one that never saw them. If the call is interrupted, repeat it.

    Parameters
    ----------
    state
        A state's name. Shards that hold other states too are written again without it.
    shard
        A shard's number, as `status` lists it.
    """
    repository = context.repository
    if shard is not None and state is None:
        step = partial(_forget_shard, repository, shard)
    elif state is not None and shard is None:
        step = partial(_forget_state, context, str(state))
    else:
        raise InputError(
            Message(
                "Name what to forget with either ", Option("state"), " or ", Option("shard"), "."
            )
        )
    result = repository.retrying(step)
    erase(repository)
    return result


def _forget_shard(repository: Repository, number: int) -> Forgotten:
    what, result = f"shard {number}", Forgotten()

    def decide(now: Catalogue) -> Change:
        nonlocal result
        if (shard := now[SHARDS].get(number)) is None:
            if what in now[ERASURES]:
                return {}
            raise InputError(f"There is no {what}. `lifestream status --shards` lists them.")
        change = removal_of(now, [number], f"{shard.label}, since forgotten").change()
        result = Forgotten(shard.rows, (number,), (), _marked(change), _sources([shard]))
        return combine(change, erasure(what))

    repository.read()  # says so if there is no store
    repository.commit(decide)
    return result


def _forget_state(context: Context, state: str) -> Forgotten:
    repository, what, result = context.repository, f"state {state!r}", Forgotten()
    catalogue = repository.read()
    if state not in (known := row_status.everything(catalogue)):
        if what in catalogue[ERASURES]:
            return result
        others = f", only {listed(sorted(known))}" if known else ""
        raise InputError(f"There is no {what}{others}.")
    fresh = _rewritten(context, state)

    def decide(now: Catalogue) -> Change:
        nonlocal result
        if not (holding := _holding(now, state)):
            raise ConflictError(f"Another process has forgotten {what} meanwhile.")
        whole = [s.number for s in holding if len(s.states) == 1]
        kept = {s.number: _without(s, state, fresh) for s in holding if len(s.states) > 1}
        numbers = {s.number for s in holding}
        change = Removal(now, {state: numbers}, numbers, whole, f"{what}, since forgotten").change()
        rows = sum(s.states[state] for s in holding)
        result = Forgotten(rows, tuple(whole), tuple(kept), _marked(change), _sources(holding))
        return combine(change, SHARDS.put_all(kept), erasure(what))

    repository.commit_or_discard(
        [path for shard in fresh.values() for path in _paths(shard)], decide
    )
    return result


def _rewritten(context: Context, state: str) -> _Rewritten:
    """Shards that arrive meanwhile are caught up with, or a busy store could never forget."""
    repository, fresh = context.repository, _Rewritten()
    while True:
        catalogue = repository.read()
        mixed = [s for s in _holding(catalogue, state) if s.has_rows and len(s.states) > 1]
        if not (due := [shard for shard in mixed if _paths(shard) not in fresh]):
            return fresh
        with context.compute.progress("Rewriting shards", sum(s.rows for s in due)) as advance:
            task = partial(_rewrite, repository, columns_of(catalogue), state)
            written = write_all(context, task, due, _REWRITE_MEMORY, advance)
        fresh.update(zip(map(_paths, due), written, strict=True))


def _paths(shard: Shard) -> tuple[str, ...]:
    return tuple(shard.folders.values())


def _holding(catalogue: Catalogue, state: str) -> list[Shard]:
    return [shard for shard in catalogue[SHARDS].values() if state in shard.states]


def _without(shard: Shard, state: str, fresh: _Rewritten) -> Shard:
    """It keeps its `contents`, so that ingesting its file again does not bring the state back."""
    if not shard.has_rows:
        folders = {role: path for role, path in shard.folders.items() if role != f"summary:{state}"}
        shard = replace(shard, folders=folders)
    elif new := fresh.get(_paths(shard)):
        shard = replace(shard, folders=new.folders, time_range=new.time_range, remains=new.contents)
    else:
        raise ConflictError(f"{shard.label} arrived or changed meanwhile.")
    return replace(
        shard,
        rows=shard.rows - shard.states[state],
        states={name: rows for name, rows in shard.states.items() if name != state},
        forgotten=[*shard.forgotten, state],
    )


def _rewrite(repository: Repository, columns: Sequence[str], state: str, shard: Shard) -> Shard:
    """The shard's other rows in new folders, with any later tags beside them as before."""
    current, original = ShardReader(repository, shard), ShardReader(repository, shard.as_ingested)
    with ExitStack() as stack:
        folder = stack.enter_context(repository.new_folder("tags")) if shard.is_tagged else None
        tags = LabelWriter(folder, "state") if folder else None

        def others() -> Iterator[Batch]:
            start = 0
            for batch in original.batches():
                states = current.column("state", start, start + len(batch))
                keep = np.flatnonzero(states.codes != states.names.index(state))
                start += len(batch)
                tick(len(batch))
                if tags:
                    tags.append(states[keep])
                parts: Any = batch.state, batch.target, batch.time, batch.sequence
                yield Batch(batch.features[keep], *(p if p is None else p[keep] for p in parts))

        new, _ = write_shard(repository, columns, others())
        if tags:
            tags.finish()
    return replace(new, folders=new.folders | ({"tags": folder.path} if folder else {}))


def _marked(change: Change) -> tuple[int, ...]:
    return tuple(map(int, change.get(MODELS.name, ())))


def _sources(shards: Sequence[Shard]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(shard.source for shard in shards if shard.source))
