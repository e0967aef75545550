"""Which feature map a step's moments are formed under. A store calls a frozen one a basis.

No basis is needed where the features are the encoded columns, as the raw rows' moments serve.
"""

from __future__ import annotations

from dataclasses import dataclass

from lifestream.core.features.feature_map import FeatureMap, space_for
from lifestream.core.settings import Settings
from lifestream.pipeline.records.tables import BASIS, MODELS
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.limits import MAX_DENSE_FEATURES
from lifestream_storage.messages import Message, Option

WIDE = 4096
"""Past this many columns, a rank cut goes through a prefilter."""


@dataclass(frozen=True)
class FrozenMap:
    """Where a store keeps a `FeatureMap`. Tasks are sent this, and read the map themselves."""

    name: str
    """The identity under which moments are cached."""
    folder: str
    """Empty if the map is yet to be learned."""
    width: int
    space: str | None = None
    """The space that its steps lead into. None for a prefilter alone."""

    def read(self, repository: Repository) -> FeatureMap:
        return repository.load(self.folder, FeatureMap)

    def serves(self, wanted: FrozenMap) -> bool:
        """A prefilter with axes to spare will do, since the rank cut drops them."""
        fits = self.width == wanted.width if self.space else self.width >= wanted.width
        return fits and self.space == wanted.space


def basis_for(columns: int, settings: Settings, *candidates: FrozenMap | None) -> FrozenMap | None:
    """The first candidate that serves a fit with these settings, or else one to be learned."""
    axes = prefilter_width(columns, settings.rank)
    space, width = space_for(settings, axes or columns)
    if not (axes or space):
        return None
    wanted = FrozenMap("yet to be learned", "", width, space)
    return next((basis for basis in candidates if basis and basis.serves(wanted)), wanted)


def prefilter_width(columns: int, rank: int | None) -> int | None:
    """How many axes the prefilter for this fit has. None if there is no prefilter."""
    if rank is not None and columns > WIDE:
        if rank > WIDE // 2:
            most = f" can be at most {WIDE // 2:,}."
            raise InputError(Message(f"With {columns:,} features, ", Option("rank"), most))
        return rank + max(rank // 4, 16)  # spare axes make the leading ones converge
    if columns > MAX_DENSE_FEATURES:
        raise InputError(
            Message(
                f"The store has {columns:,} features, and past {MAX_DENSE_FEATURES:,} a fit needs ",
                Option("rank"),
                " (try ",
                Option("rank", 128),
                f"): one covariance would take {8 * columns**2 / 1e9:,.1f} GB.",
            )
        )
    return None


def model_basis(catalogue: Catalogue, model: int) -> FrozenMap | None:
    """The basis of a model's moments. The model keeps its own copy."""
    record = catalogue[MODELS][model]
    if not (basis := record.basis):
        return None
    return FrozenMap(basis.name, record.folders["model"], basis.width, basis.space)


def store_basis(catalogue: Catalogue) -> FrozenMap | None:
    """The basis that was learned last, which new fits reuse."""
    if not (record := catalogue[BASIS]):
        return None
    return FrozenMap(record.name, record.folders["basis"], record.width, record.space)
