"""Wide rows are first projected onto a basis, the prefilter. This says which one applies."""

from __future__ import annotations

from dataclasses import dataclass

from lifestream.core.coding.intake import Intake
from lifestream.pipeline.records.tables import BASIS, MODELS
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.limits import MAX_DENSE_FEATURES
from lifestream_storage.messages import Message, Option

WIDE = 4096
"""Past this many columns, a rank cut goes through a prefilter."""


@dataclass(frozen=True)
class Prefilter:
    """A frozen prefilter for wide rows: it and its encoding are in `folder`."""

    name: str
    folder: str
    width: int

    def read(self, repository: Repository) -> Intake:
        return repository.load(self.folder, Intake)


def basis_width(columns: int, rank: int | None) -> int | None:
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


def model_basis(catalogue: Catalogue, model: int) -> Prefilter | None:
    """The basis of a model's moments. The model keeps its own copy."""
    record = catalogue[MODELS][model]
    basis = record.basis
    return Prefilter(basis.name, record.folders["model"], basis.width) if basis else None


def frozen_basis(catalogue: Catalogue, width: int) -> Prefilter | None:
    """The store's basis, if it is wide enough."""
    record = catalogue[BASIS]
    if record is None or record.width < width:
        return None
    return Prefilter(record.name, record.folders["basis"], record.width)
