"""Hidden-state models in the store, one for each set of columns, and which one a call means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xxhash import xxh3_64_hexdigest

from lifestream.core.wording import listed
from lifestream.hmm.fitting import Fit
from lifestream.hmm.model import StateModel
from lifestream.hmm.regimes import Regime, describe, regime_names
from lifestream.hmm.settings import Settings
from lifestream.pipeline.hmm.timeline import SequenceSource
from lifestream.pipeline.records.schema import columns_of, roles_of
from lifestream.pipeline.records.tables import HMM_MODELS
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import Shard
from lifestream_storage.messages import Message, Option

Columns = tuple[str, ...]
"""In the store's order."""
Named = str | Sequence[str] | None
"""One column or several, or the name of a model."""

_SPELLED_OUT = 4


@dataclass(frozen=True)
class Ordering:
    """How rows fall into unbroken series. `HMMOptions` describes and checks each field."""

    sequence_from: SequenceSource = "column"
    max_gap: float | None = None


@dataclass(frozen=True, eq=False)
class Learned:
    """What the folder of a hidden-state model holds."""

    stored_as: ClassVar = "hmm model"

    fit: Fit
    ordering: Ordering
    max_gap: float
    """As it was given or found, in the units of the stored times."""
    shards: tuple[str, ...]
    """The `identity` of each that was learned from."""
    columns: tuple[str, ...] = ()
    """Empty in a model that release 0.1.0 stored, whose one column is its name."""
    numbers: tuple[int, ...] = ()
    """The number in each regime's name, if that is not its place."""
    unused: int = 0
    """No earlier regime had this number or a higher one."""
    lineage: tuple[int, ...] = ()
    """The earlier versions whose regimes' names this one continues."""
    settings: Settings | None = None
    """Those of the fit. Up to format 2 they were not kept."""

    @property
    def regimes(self) -> StateModel | None:
        """The model that tags. A spectral one does not."""
        return self.fit.shown if isinstance(self.fit.shown, StateModel) else None

    @property
    def regime_numbers(self) -> tuple[int, ...]:
        return self.numbers or tuple(range(self.regimes.n_states if self.regimes else 0))

    def described(self, columns: Columns) -> tuple[Regime, ...]:
        names = regime_names(self.regime_numbers)
        return describe(self.regimes, names, columns) if self.regimes else ()


@dataclass(frozen=True, eq=False)
class Current:
    """A model, as one catalogue has it."""

    columns: Columns
    version: int
    stale: bool
    learned: Learned
    folders: Mapping[str, str]
    """The folder "sample" holds a `Sample`. It goes if rows that it covers are removed."""

    @classmethod
    def of(cls, repository: Repository, catalogue: Catalogue, named: Named) -> Current:
        key = choose_model(catalogue, named)
        record = catalogue[HMM_MODELS][key]
        learned = repository.load(record.folders["model"], Learned)
        return cls(learned.columns or (key,), record.version, record.stale, learned, record.folders)

    @property
    def key(self) -> str:
        return model_key(self.columns)

    @property
    def notes(self) -> list[str]:
        if not self.stale:
            return []
        return ["The model learned from rows that have been removed. Run `lifestream hmm fit`."]


def identity(shard: Shard) -> str:
    """Return a shard's content hashes, which change only if it is replaced."""
    return "+".join(sorted(shard.contents))


def model_key(columns: Columns) -> str:
    """Return the name of the model of these columns, which for one column is its own."""
    if len(columns) <= _SPELLED_OUT:
        return " + ".join(columns)
    digest = xxh3_64_hexdigest(ascii(columns).encode())[:6]
    return f"{columns[0]} + {len(columns) - 1} more ({digest})"


def places_of(catalogue: Catalogue, columns: Columns) -> tuple[int, ...]:
    places = {name: place for place, name in enumerate(columns_of(catalogue))}
    return tuple(places[name] for name in columns)


def choose_columns(catalogue: Catalogue, named: Named) -> Columns:
    """Return the columns that are named, or else all the features that hold any value."""
    features, others = columns_of(catalogue), set(roles_of(catalogue).blank)
    chosen = {_feature(features, name) for name in _names(named)} or set(features) - others
    if refused := sorted(chosen & others if chosen else others):
        raise InputError(f"Hidden states are found in values, and {listed(refused)} has none.")
    columns = tuple(name for name in features if name in chosen)
    if len(columns) > 1 and (key := model_key(columns)) in features:
        raise InputError(
            f"The model of {listed(columns)} would have the name of the feature {key!r}. Model "
            "other columns."
        )
    return columns


def meant_key(catalogue: Catalogue, named: Named) -> str:
    """Return the name of the model that is named, or of the only one. It need not exist."""
    models, names = catalogue[HMM_MODELS], _names(named)
    if len(candidates := names or list(models)) == 1 and candidates[0] in models:
        return candidates[0]
    return model_key(choose_columns(catalogue, names))


def choose_model(catalogue: Catalogue, named: Named) -> str:
    """Return the name of the stored model that is meant, or say why there is none."""
    models = catalogue[HMM_MODELS]
    if not models:
        raise InputError("The store has no hidden-state model. Run `lifestream hmm fit`.")
    if not named and len(models) > 1:
        raise InputError(Message("Name one model with ", Option("column"), f": {listed(models)}."))
    if (key := meant_key(catalogue, named)) not in models:
        raise InputError(
            f"There is a hidden-state model of {listed(models)}, but none of {key!r}. Run "
            "`lifestream hmm fit` on it."
        )
    return key


def _names(named: Named) -> list[str]:
    return [named] if isinstance(named, str) else list(named or ())


def _feature(features: Sequence[str], name: str) -> str:
    if name in features:
        return name
    alike = [one for one in features if one.casefold() == str(name).strip().casefold()]
    if len(alike) != 1:
        raise InputError(f"The store has no feature {name!r}. It has {listed(alike or features)}.")
    return alike[0]
