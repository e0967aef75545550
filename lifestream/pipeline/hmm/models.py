"""Hidden-state models in the store: one for each column that has been fitted."""

from __future__ import annotations

from dataclasses import dataclass

from lifestream.core.wording import listed
from lifestream.hmm.explicit import ExplicitModel
from lifestream.hmm.model import Model
from lifestream.hmm.spectral import SpectralModel
from lifestream.pipeline.hmm.statistic import Ordering
from lifestream.pipeline.records.schema import columns_of
from lifestream.pipeline.records.tables import HMM_MODELS
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import Shard
from lifestream_storage.messages import Message, Option


@dataclass(frozen=True, eq=False)
class Learned:
    """What the folder of a hidden-state model holds."""

    explicit: ExplicitModel | None
    spectral: SpectralModel | None
    """Exactly one of the two is set."""
    bandwidth: float
    ordering: Ordering
    max_gap: float
    """As it was given or found, in the units of the stored times."""
    shards: tuple[str, ...]
    """The `identity` of each that was learned from."""

    @property
    def model(self) -> Model:
        (model,) = filter(None, (self.explicit, self.spectral))
        return model


@dataclass(frozen=True, eq=False)
class Current:
    """A column's model, as one catalogue has it."""

    column: str
    version: int
    stale: bool
    learned: Learned
    reference: str | None
    """The folder of the sample that new rows are judged against, unless it has been forgotten."""

    @classmethod
    def of(cls, repository: Repository, catalogue: Catalogue, column: str | None) -> Current:
        if not catalogue[HMM_MODELS]:
            raise InputError("The store has no hidden-state model. Run `lifestream hmm fit`.")
        column = choose_column(catalogue, column)
        if column not in catalogue[HMM_MODELS]:
            raise InputError(
                f"There is a hidden-state model of {listed(catalogue[HMM_MODELS])}, but none of "
                f"{column!r}. Run `lifestream hmm fit` on it."
            )
        record = catalogue[HMM_MODELS][column]
        learned = repository.load(record.folders["model"], Learned)
        return cls(column, record.version, record.stale, learned, record.folders.get("reference"))

    @property
    def notes(self) -> list[str]:
        if not self.stale:
            return []
        return ["The model learned from rows that have been removed. Run `lifestream hmm fit`."]


def identity(shard: Shard) -> str:
    """Return a shard's content hashes, which change only if it is replaced."""
    return "+".join(sorted(shard.contents))


def choose_column(catalogue: Catalogue, name: str | None) -> str:
    """Return the column that is named, or else the only one that can be meant."""
    columns = columns_of(catalogue)
    if name is None:
        options = tuple(catalogue[HMM_MODELS]) or columns
        if len(options) > 1:
            raise InputError(
                Message("Name one column with ", Option("column"), f": {listed(options)}.")
            )
        return options[0]
    if name in columns:
        return name
    alike = [column for column in columns if column.casefold() == name.strip().casefold()]
    if len(alike) != 1:
        raise InputError(f"The store has no feature {name!r}. It has {listed(alike or columns)}.")
    return alike[0]


def regime_names(model: Model) -> tuple[str, ...]:
    return tuple(f"regime-{number}" for number in range(model.n_states))
