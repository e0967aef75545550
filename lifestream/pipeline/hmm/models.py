"""Hidden-state models in the store: one for each set of columns that has been fitted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from lifestream.core.arrays import axes
from lifestream.hmm.channels.model import JointModel
from lifestream.hmm.chunks import Floats
from lifestream.hmm.describing import Regime, describe, regime_names
from lifestream.hmm.explicit import ExplicitModel, StateModel
from lifestream.hmm.model import Model
from lifestream.hmm.spectral import SpectralModel
from lifestream.pipeline.hmm.choosing import Columns, Named, choose_model, model_key
from lifestream.pipeline.hmm.statistic import Ordering
from lifestream.pipeline.records.tables import HMM_MODELS
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import Shard


@dataclass(frozen=True, eq=False)
class Lasting:
    """`Fit.lasting`, under dimensions of its own, as its size is not the model's."""

    weight: float
    initial: Floats = axes("lasting")
    transition: Floats = axes("next_lasting", "lasting")
    emission: Floats = axes("cell", "lasting")


@dataclass(frozen=True, eq=False)
class Learned:
    """What the folder of a hidden-state model holds."""

    explicit: ExplicitModel | None
    spectral: SpectralModel | None
    """Exactly one of these two and `joint` is set."""
    bandwidth: float
    ordering: Ordering
    max_gap: float
    """As it was given or found, in the units of the stored times."""
    shards: tuple[str, ...]
    """The `identity` of each that was learned from."""
    columns: tuple[str, ...] = ()
    """Empty in a model that release 0.1.0 stored, whose one column is its name."""
    joint: JointModel | None = None
    lasting: Lasting | None = None
    numbers: tuple[int, ...] = ()
    """The number in each regime's name, if that is not its place."""
    unused: int = 0
    """No earlier regime had this number or a higher one."""
    lineage: tuple[int, ...] = ()
    """The earlier versions whose regimes' names this one continues."""

    @property
    def model(self) -> Model:
        (model,) = filter(None, (self.explicit, self.spectral, self.joint))
        return model

    @property
    def regimes(self) -> StateModel | None:
        """The model that tags. A spectral one does not."""
        if self.explicit and (own := self.lasting):
            cells = self.explicit.cells
            return ExplicitModel(
                cells, own.initial, own.transition, own.emission, weight=own.weight
            )
        return self.explicit or self.joint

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
    """The folder "usual" holds a `Reference`, and "sample" a `SeriesSample` of several channels.
    Both go if rows that they cover are removed."""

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
