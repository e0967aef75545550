"""The forget step: a state or a shard leaves the store, with all that was learned from it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from lifestream.core.errors import DataError
from lifestream.core.wording import listed
from lifestream.pipeline.context import Context, Result
from lifestream.pipeline.ingest.labelling import Labeller
from lifestream.pipeline.maintenance.rewriting import Holders, redacted, rewrite_mixed
from lifestream.pipeline.models.fit import refit
from lifestream.pipeline.models.versions import load_model, without_models
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.erasures import erase, erasure
from lifestream.pipeline.records.tables import (
    BASIS,
    CURRENT,
    ERASURES,
    HMM_MODELS,
    MODELS,
    ROW_KEYS,
    CurrentModel,
)
from lifestream_storage.errors import ConflictError, DamagedStoreError, InputError
from lifestream_storage.format.catalogue import Catalogue, Change, Removal, combine
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS, Shard, removal_of, rows_by_state
from lifestream_storage.messages import Message, Option


@dataclass(frozen=True)
class Forgotten(Result):
    """What left the store. It counts no rows if the call only finished one that was interrupted."""

    rows: int = 0
    removed: tuple[int, ...] = ()
    """The shards that are gone."""
    rewritten: tuple[int, ...] = ()
    """The shards that remain, with their other states."""
    stale_models: tuple[int, ...] = ()
    """With `keep_models`, the models that learned from the rows. They are marked, and usable."""
    sources: tuple[str, ...] = ()
    """The files that the rows came from, which are left as they are."""
    deleted_models: tuple[int, ...] = ()
    deleted_hidden_models: tuple[str, ...] = ()
    """By their names."""
    model: int | None = None
    """The model that was fitted in place of the current one."""
    notes: tuple[str, ...] = ()
    waiting_labels: int = 0
    """How many labels went that were still waiting for their rows."""


def forget(
    context: Context,
    *,
    state: str | None = None,
    shard: int | None = None,
    keep_models: bool = False,
    waiting_labels: bool = False,
) -> Forgotten:
    """Delete a state's or a shard's rows, and the models that learned from them, for good.

    If the current model is among them, it is fitted again with its own settings on the rest of its
    rows. If the call is interrupted, repeat it.

    Parameters
    ----------
    state
        A state's name. Shards that hold other states too are written again without it.
    shard
        A shard's number, as `status` lists it.
    keep_models
        Only mark those models as stale. Their means and covariances can give the rows away.
    waiting_labels
        In place of rows, forget all the labels that have found none.

    Returns
    -------
    Forgotten
    """
    repository = context.repository
    if (state is not None) + (shard is not None) + waiting_labels != 1:
        either = Option("state"), " or ", Option("shard"), ", or ", Option("waiting_labels", True)
        raise InputError(Message("Name what to forget with either ", *either, "."))
    if shard is not None:
        step = partial(_forget_shard, repository, shard, keep_models)
    elif state is not None:
        step = partial(_forget_state, context, str(state), keep_models)
    else:
        step = partial(_forget_waiting, repository, None)
    result = repository.retrying(step)
    erase(repository)
    if not (earlier := _current(repository.read()).to_refit):
        return result
    try:
        model = refit(context, earlier)
    except (DataError, InputError) as error:
        repository.commit(lambda now: CURRENT.put(replace(_current(now), to_refit=None)))
        failed = Message("No model is current, as the refit failed. ", str(error))
        return replace(result, notes=(*result.notes, failed))
    note = f"Model {model.number} has its own features: train your predictor again for it."
    return replace(result, model=model.number, notes=(*result.notes, note))


def _forget_shard(repository: Repository, number: int, keep_models: bool) -> Forgotten:
    what, result = f"shard {number}", Forgotten()

    def decide(now: Catalogue) -> Change:
        nonlocal result
        if (shard := now[SHARDS].get(number)) is None:
            if _was_interrupted(now, what):
                return {}
            raise InputError(f"There is no {what}. `lifestream status --shards` lists them.")
        removal = removal_of(now, [number], f"{shard.label}, since forgotten")
        result = Forgotten(shard.rows, (number,), sources=_sources([shard]))
        change, result = _forgetting(repository, removal, None, keep_models, result)
        return combine(change, erasure(what))

    repository.read()  # says so if there is no store
    repository.commit(decide)
    return result


def _forget_waiting(repository: Repository, state: str | None) -> Forgotten:
    labeller, count = Labeller(repository), 0

    def decide(now: Catalogue) -> Change:
        nonlocal count
        change, count = labeller.forget(now, state)
        return change and combine(
            change, erasure("labels" if state is None else f"state {state!r}")
        )

    repository.read()  # says so if there is no store
    repository.commit(decide, labeller.written)
    return Forgotten(waiting_labels=count)


def _forget_state(context: Context, state: str, keep_models: bool) -> Forgotten:
    repository, what, result = context.repository, f"state {state!r}", Forgotten()
    catalogue, holders = repository.read(), Holders(repository, state)
    if not holders.shards(catalogue):
        result = _forget_waiting(repository, state)
        if result.waiting_labels or _was_interrupted(catalogue, what):
            return result
        known = row_status.everything(catalogue)
        others = f", only {listed(sorted(known))}" if known else ""
        raise InputError(f"There is no {what}{others}.")
    fresh, labeller = rewrite_mixed(context, holders), Labeller(repository)
    labeller.written += [path for new in fresh.values() for path in new.folders.values()]

    def decide(now: Catalogue) -> Change:
        nonlocal result
        shards = {shard.number: shard for shard in holders.shards(now)}
        kept = tuple(number for number, shard in shards.items() if holders.rows(shard) < shard.rows)
        if not shards or any(n not in fresh or fresh[n].before != shards[n] for n in kept):
            raise ConflictError(f"Another process changed the shards of {what} meanwhile.")
        whole = tuple(
            number for number, shard in shards.items() if holders.rows(shard) == shard.rows
        )
        # Retagged rows are scattered over their shard's present states.
        lost = rows_by_state(shard for shard in shards.values() if state not in shard.states)
        lost[state] = [number for number, shard in shards.items() if state in shard.states]
        removal = Removal(
            now,
            {s: set(numbers) for s, numbers in lost.items()},
            shards,
            set(whole),
            f"{what}, since forgotten",
        )
        rows = sum(map(holders.rows, shards.values()))
        result = Forgotten(rows, whole, kept, sources=_sources(list(shards.values())))
        change, result = _forgetting(repository, removal, state, keep_models, result)
        waiting, count = labeller.forget(now, state)
        result = replace(result, waiting_labels=count)
        return combine(
            change,
            waiting,
            SHARDS.put_all({number: fresh[number].shard for number in kept}),
            ROW_KEYS.put_all({number: fresh[number].keys for number in kept}),
            erasure(what),
        )

    repository.commit(decide, labeller.written)
    return result


def _forgetting(
    repository: Repository, removal: Removal, state: str | None, keep: bool, result: Forgotten
) -> tuple[Change, Forgotten]:
    """The change that removes the rows and their models, and `result` with those models named."""
    catalogue, change = removal.catalogue, removal.change()
    if keep:
        stale = tuple(n for n, model in catalogue[MODELS].items() if model.learned_from(removal))
        note = (
            f"Models that learned from them: {', '.join(map(str, stale))}. These can give the rows "
            "away. Remove them with `lifestream models delete` before you fit again."
        )
        return change, replace(result, stale_models=stale, notes=(note,) if stale else ())

    # A stale model's record no longer says which rows it had, if those were replaced or retagged.
    revised = any(
        s.place or s.is_tagged for s in map(catalogue[SHARDS].__getitem__, removal.shrunk)
    )
    numbers = tuple(
        number
        for number, model in catalogue[MODELS].items()
        if model.learned_from(removal)
        or _basis_learned_from(removal, number)
        or (model.stale and (revised or _had_state(repository, catalogue, number, state)))
    )
    numbers = tuple(sorted({*numbers, *_heirs(repository, removal, numbers)}))
    hidden = catalogue[HMM_MODELS].items()
    columns = tuple(c for c, model in hidden if model.covers(removal) or (model.stale and revised))
    change = combine(change, without_models(catalogue.after(change), numbers))
    change = combine(
        change, catalogue.dropped(HMM_MODELS, columns), redacted(repository, removal, state)
    )
    if (current := _current(catalogue).model) in numbers:
        earlier = replace(catalogue[MODELS][current], folders={}, notes=[])
        change = combine(
            change, CURRENT.put(replace(_current(catalogue.after(change)), to_refit=earlier))
        )
    note = (
        f"Deleted the hidden-state model of {listed(columns)}, which learned from the rows. Run "
        "`lifestream hmm fit` with the options that it first had, and `hmm tag` if it gave states."
    )
    notes = (note,) if columns else ()
    return change, replace(
        result, deleted_models=numbers, deleted_hidden_models=columns, notes=notes
    )


def _basis_learned_from(removal: Removal, number: int) -> bool:
    """A wide model's prefilter may have been found from rows that the model itself left out."""
    catalogue = removal.catalogue
    model, stored = catalogue[MODELS][number], catalogue[BASIS]
    if model.basis is None:
        return False
    found_at = stored.version if stored and stored.name == model.basis.name else model.version
    return any(catalogue[SHARDS][shard].arrival <= found_at for shard in removal.shrunk)


def _heirs(repository: Repository, removal: Removal, going: Sequence[int]) -> Iterator[int]:
    """The refits that may have kept, as their origin, the mean of a model of the removed rows."""
    catalogue, clean = removal.catalogue, set()
    first = min(catalogue[SHARDS][shard].arrival for shard in removal.shrunk)
    others = {number: record for number, record in catalogue[MODELS].items() if number not in going}
    for number in others if any(record.version >= first for record in others.values()) else ():
        with suppress(DamagedStoreError):
            model = load_model(repository, catalogue, number)
            if model.origin is None or others[number].version < first:
                clean.add(model.mean.tobytes())
            elif model.origin.tobytes() not in clean:
                yield number


def _had_state(
    repository: Repository, catalogue: Catalogue, number: int, state: str | None
) -> bool:
    with suppress(DamagedStoreError):
        return state is not None and state in load_model(repository, catalogue, number).states
    return True


def _was_interrupted(catalogue: Catalogue, what: str) -> bool:
    return what in catalogue[ERASURES] or _current(catalogue).to_refit is not None


def _current(catalogue: Catalogue) -> CurrentModel:
    return catalogue[CURRENT] or CurrentModel()


def _sources(shards: Sequence[Shard]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(shard.source for shard in shards if shard.source))
