"""Model versions: listing, loading and comparing them, and choosing the current one."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lifestream.core.arrays import root
from lifestream.core.errors import DataError
from lifestream.life.model import Model
from lifestream.pipeline.context import Context, Result
from lifestream.pipeline.models.results import ModelVersion, StoredModel
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.erasures import erase, erasure
from lifestream.pipeline.records.schema import columns_of, roles_of
from lifestream.pipeline.records.tables import (
    BASIS,
    CURRENT,
    ERASURES,
    MODELS,
    MOMENTS,
    CurrentModel,
)
from lifestream_storage.errors import InputError
from lifestream_storage.format import codec
from lifestream_storage.format.catalogue import Catalogue, Change, combine
from lifestream_storage.format.repository import Repository


def models(context: Context) -> list[ModelVersion]:
    """Every model version, oldest first."""
    return versions(context.repository.read())


def model(context: Context, number: int | None = None) -> StoredModel:
    """A model version: by default, the current one."""
    catalogue = context.repository.read()
    number = resolve_number(catalogue, number)
    return describe(
        context.repository, catalogue, number, load_model(context.repository, catalogue, number)
    )


def promote(context: Context, number: int) -> ModelVersion:
    """Make this version the current model."""
    catalogue = context.repository.commit(lambda c: made_current(c, resolve_number(c, number)))
    return _version(catalogue, number)


def rollback(context: Context) -> ModelVersion:
    """Return to the model that was current before this one. It can be repeated."""

    def decide(catalogue: Catalogue) -> Change:
        number = resolve_number(catalogue, None)
        if not (earlier := (catalogue[CURRENT] or CurrentModel()).earlier):
            raise InputError(
                f"No model was current before model {number}. Use `promote` to name one."
            )
        return CURRENT.put(CurrentModel(earlier[-1], earlier[:-1]))

    catalogue = context.repository.commit(decide)
    return _version(catalogue, resolve_number(catalogue, None))


def delete(context: Context, *numbers: int) -> None:
    """Delete model versions from the disk, for good. Their checks stay in the history.

    Parameters
    ----------
    numbers
        The versions. The current one can be among them only if it is stale.
    """

    def decide(catalogue: Catalogue) -> Change:
        chosen = {resolve_number(catalogue, number) for number in numbers}
        current = row_status.current_model(catalogue)
        if current in chosen and not catalogue[MODELS][current].stale:
            raise InputError(f"Model {current} is current. Fit or promote another one first.")
        return combine(without_models(catalogue, chosen), erasure("models"))

    if not numbers:
        raise InputError("Name at least one model to delete.")
    catalogue = context.repository.read()
    interrupted = "models" in catalogue[ERASURES] and catalogue[MODELS].keys().isdisjoint(numbers)
    if not interrupted:
        context.repository.commit(decide)
    erase(context.repository)


def without_models(catalogue: Catalogue, numbers: Collection[int]) -> Change:
    """The change that deletes these models, and whatever only they had a use for."""
    before = catalogue[CURRENT] or CurrentModel()
    earlier = [number for number in before.earlier if number not in numbers]
    after = replace(
        before, model=None if before.model in numbers else before.model, earlier=earlier
    )
    bases = [catalogue[BASIS], *(m.basis for n, m in catalogue[MODELS].items() if n not in numbers)]
    in_use = {None, *(basis.name for basis in bases if basis)}
    unused = [key for key, cached in catalogue[MOMENTS].items() if cached.basis not in in_use]
    return combine(
        catalogue.dropped(MODELS, numbers),
        catalogue.dropped(MOMENTS, unused),
        CURRENT.put(after) if after != before else {},
    )


def resolve_number(catalogue: Catalogue, number: int | None) -> int:
    """`number` if there is such a model, or that of the current one."""
    if not catalogue[MODELS]:
        raise InputError("The store has no model yet. Run `fit` first.")
    if number is None and (number := row_status.current_model(catalogue)) is None:
        raise InputError("No model is current. `lifestream models promote` chooses one.")
    if number not in catalogue[MODELS]:
        raise InputError(f"There is no model {number}. The newest is {max(catalogue[MODELS])}.")
    return number


def stale_notes(catalogue: Catalogue, number: int) -> list[str]:
    return [
        f"Model {number} learned from {what}. Fit again to be rid of it."
        for what in catalogue[MODELS][number].stale
    ]


def load_model(repository: Repository, catalogue: Catalogue, number: int) -> Model:
    return repository.load(catalogue[MODELS][number].folders["model"], Model)


def made_current(catalogue: Catalogue, number: int) -> Change:
    before = catalogue[CURRENT] or CurrentModel()
    if before.model == number:
        return {}
    earlier = [*before.earlier, before.model][-100:] if before.model else before.earlier
    accepted = catalogue[MODELS][number].accepted
    rows = row_status.learned(catalogue, number) if accepted else {}
    return combine(
        CURRENT.put(CurrentModel(number, earlier)),
        row_status.release(catalogue, {state: rows.get(state, []) for state in accepted}),
    )


def versions(catalogue: Catalogue) -> list[ModelVersion]:
    return [_version(catalogue, number) for number in catalogue[MODELS]]


def describe(
    repository: Repository, catalogue: Catalogue, number: int, model: Model
) -> StoredModel:
    version = vars(_version(catalogue, number))
    columns, roles = columns_of(catalogue), roles_of(catalogue)
    return StoredModel(
        **version, columns=columns, _roles=roles, _model=model, _repository=repository
    )


def _version(catalogue: Catalogue, number: int) -> ModelVersion:
    record = catalogue[MODELS][number]
    return ModelVersion(
        number=number,
        current=number == row_status.current_model(catalogue),
        settings=codec.to_json(record.options),
        stale=tuple(record.stale),
        notes=tuple(record.notes),
        fitted=record.fitted,
        k=record.k,
        dependence=record.dependence,
        n_states=record.n_states,
        rows=record.rows,
    )


@dataclass(frozen=True)
class Comparison(Result):
    """How far two models' kept features lie apart."""

    models: tuple[int, int]
    k: tuple[int, int]
    angles: tuple[float, ...]
    """Principal angles in degrees, largest first, one for each feature of the smaller model.

    Their cosines are the canonical correlations of the two sets of features over the first
    model's rows, so they do not depend on the columns' units.
    """

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"angle": self.angles[0]}


def compare(context: Context, first: int, second: int | None = None) -> Comparison:
    """The angles between two versions' kept features. `second` is by default the current one."""
    from scipy.linalg import subspace_angles

    catalogue = context.repository.read()
    numbers = resolve_number(catalogue, first), resolve_number(catalogue, second)
    a, b = (load_model(context.repository, catalogue, number) for number in numbers)
    if not a.feature_map.has_columns_of(b.feature_map):
        raise DataError(f"Models {numbers[0]} and {numbers[1]} were fitted in different spaces.")
    factor = root(a.pool.covariance).T
    spans = [a.feature_map.from_columns(model.components.T) for model in (a, b)]
    angles = np.degrees(subspace_angles(factor @ spans[0], factor @ spans[1]))
    if not len(angles):
        raise DataError(
            f"Model {numbers[1]}'s features do not vary over model {numbers[0]}'s rows."
        )
    return Comparison(numbers, (a.k, b.k), tuple(angles.tolist()))
