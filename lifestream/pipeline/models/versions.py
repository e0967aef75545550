"""Model versions: which one is current, how two differ, and one as a file for NumPy."""

from __future__ import annotations

import io
import os
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.model import Model
from lifestream.display.notebook import render
from lifestream.pipeline.context import Context
from lifestream.pipeline.records import codec, row_status
from lifestream.pipeline.records.schema import columns_of
from lifestream_storage.backends.opening import write_file
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue, Change, combine
from lifestream_storage.format.repository import Repository

_MOST_BARS = 160


@dataclass(frozen=True)
class ModelVersion:
    """One line of a store's list of models."""

    number: int
    current: bool
    fitted: str
    """When, in ISO 8601."""
    settings: dict[str, Any]
    k: int
    dependence: float
    """The mean KL divergence between two states, in nats, after shrinkage."""
    n_states: int
    rows: int
    stale: tuple[str, ...]
    """What it learned from that has since been forgotten, replaced or retagged."""
    notes: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {name: codec.to_json(getattr(self, name)) for name in ModelVersion.__annotations__}


@dataclass(frozen=True, eq=False)
class StoredModel(ModelVersion):
    """A model version with its numbers."""

    columns: tuple[str, ...] = field(repr=False)
    _model: Model = field(repr=False)

    @property
    def states(self) -> tuple[str, ...]:
        return self._model.states

    @property
    def eigenvalues(self) -> Array:
        """Ascending. 1 means state-independent."""
        return self._model.eigenvalues

    @property
    def noise_floor(self) -> float:
        """About the largest `λ − 1` that sampling noise alone would give."""
        return self._model.noise_floor

    @property
    def components(self) -> Array:
        """(k, columns). The kept features are `(X - mean) @ components.T`."""
        return self._model.components

    @property
    def mean(self) -> Array:
        return self._model.mean

    def transform(self, X: Any, output: Literal["features", "columns"] = "features") -> Any:
        """The kept features of rows in memory. A data frame's columns are taken by name."""
        from lifestream_storage.reading import Table
        from lifestream_storage.roles import Roles

        projection = self._model.projection(output)
        table = Table(X, Roles(features=self.columns), features_only=True)
        return np.concatenate([projection(batch.features) for batch in table.batches()])

    def _repr_html_(self) -> str:
        values = self.eigenvalues - 1
        shown = np.unique(np.linspace(0, len(values) - 1, _MOST_BARS).round().astype(int))
        floor = max(self.noise_floor, 1e-12)
        logs = np.log(np.append(values[shown], floor).clip(floor / 100))
        *heights, level = 0.05 + 0.95 * (logs - logs.min()) / (np.ptp(logs) or 1)
        return render("model", self, list(zip(heights, shown < self.k, strict=True)), level)

    @property
    def _kept_dependence(self) -> float:
        """The part of `dependence` that lies in the kept features."""
        return max(float((self.eigenvalues[: self.k] - 1).sum()) / 2, 0.0)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a small .npz file that NumPy alone can apply.

        It holds `columns`, `mean`, `components` and `eigenvalues`.
        """
        if not os.fspath(path).endswith(".npz"):
            raise InputError(f"The exported model {path} must end in .npz.")
        arrays = {"mean": self.mean, "components": self.components, "eigenvalues": self.eigenvalues}
        np.savez(file := io.BytesIO(), allow_pickle=False, columns=np.array(self.columns), **arrays)
        write_file(os.fspath(path), file.getvalue())

    def to_dict(self) -> dict[str, Any]:
        figures = {"eigenvalues": self.eigenvalues.tolist(), "noise_floor": self.noise_floor}
        return super().to_dict() | figures | {"states": list(self.states)}


@dataclass(frozen=True)
class Comparison:
    """How far two models' kept features lie apart."""

    models: tuple[int, int]
    k: tuple[int, int]
    angles: tuple[float, ...]
    """Principal angles in degrees, largest first, one for each feature of the smaller model.

    Their cosines are the canonical correlations of the two sets of features over the first
    model's rows, so they do not depend on the columns' units.
    """

    def to_dict(self) -> dict[str, Any]:
        return codec.to_json(self) | {"angle": self.angles[0]}


def models(context: Context) -> list[ModelVersion]:
    """Every model version, oldest first."""
    return versions(context.repository.read())


def model(context: Context, number: int | None = None) -> StoredModel:
    """A model version: by default, the current one."""
    catalogue = context.repository.read()
    number = resolve_number(catalogue, number)
    return describe(catalogue, number, load_model(context.repository, catalogue, number))


def promote(context: Context, number: int) -> ModelVersion:
    """Make this version the current model."""
    catalogue = context.repository.commit(lambda c: made_current(c, resolve_number(c, number)))
    return _version(catalogue, number)


def rollback(context: Context) -> ModelVersion:
    """Return to the model that was current before this one. It can be repeated."""

    def decide(catalogue: Catalogue) -> Change:
        number = resolve_number(catalogue, None)
        *earlier, previous = catalogue["settings"]["current"]["earlier"] or [None]
        if previous is None:
            raise InputError(
                f"No model was current before model {number}. Use `promote` to name one."
            )
        return {"settings": {"current": {"model": previous, "earlier": earlier}}}

    catalogue = context.repository.commit(decide)
    return _version(catalogue, resolve_number(catalogue, None))


def compare(context: Context, first: int, second: int | None = None) -> Comparison:
    """The angles between two versions' kept features. `second` is by default the current one."""
    from scipy.linalg import subspace_angles

    catalogue = context.repository.read()
    numbers = resolve_number(catalogue, first), resolve_number(catalogue, second)
    a, b = (load_model(context.repository, catalogue, number) for number in numbers)
    scale = np.sqrt(np.maximum(a.pool.covariance.diagonal(), np.finfo(float).tiny))
    values, vectors = np.linalg.eigh(a.pool.covariance / scale / scale[:, None])
    root = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * scale
    spans = [
        m.components.T if a.prefilter is None else a.prefilter.T @ m.components.T for m in (a, b)
    ]
    angles = np.degrees(subspace_angles(root @ spans[0], root @ spans[1]))
    if not len(angles):
        raise DataError(
            f"Model {numbers[1]}'s features do not vary over model {numbers[0]}'s rows."
        )
    return Comparison(numbers, (a.k, b.k), tuple(angles.tolist()))


def resolve_number(catalogue: Catalogue, number: int | None) -> int:
    """`number` if there is such a model, or that of the current one."""
    if not catalogue["models"]:
        raise InputError("The store has no model yet. Run `fit` first.")
    if number is None and (number := row_status.current_model(catalogue)) is None:
        raise InputError("No model is current. `lifestream models promote` chooses one.")
    if str(number) not in catalogue["models"]:
        raise InputError(f"There is no model {number}. The newest is {len(catalogue['models'])}.")
    return number


def load_model(repository: Repository, catalogue: Catalogue, number: int) -> Model:
    return codec.load(repository, catalogue["models"][str(number)]["folders"]["model"], Model)


def made_current(catalogue: Catalogue, number: int) -> Change:
    before = catalogue["settings"].get("current")
    if before and before["model"] == number:
        return {}
    earlier = [*before["earlier"], before["model"]][-100:] if before else []
    accepted = catalogue["models"][str(number)]["accepted"]
    rows = row_status.learned(catalogue, number) if accepted else {}
    return combine(
        {"settings": {"current": {"model": number, "earlier": earlier}}},
        row_status.release(catalogue, {state: rows.get(state, []) for state in accepted}),
    )


def versions(catalogue: Catalogue) -> list[ModelVersion]:
    return [_version(catalogue, int(number)) for number in catalogue["models"]]


def describe(catalogue: Catalogue, number: int, model: Model) -> StoredModel:
    version = vars(_version(catalogue, number))
    return StoredModel(**version, columns=columns_of(catalogue), _model=model)


def _version(catalogue: Catalogue, number: int) -> ModelVersion:
    record = catalogue["models"][str(number)]
    return ModelVersion(
        number=number,
        current=number == row_status.current_model(catalogue),
        settings=record["settings"] | {"window": record["window"]},
        stale=tuple(record["stale"]),
        notes=tuple(record["notes"]),
        **{name: record[name] for name in ("fitted", "k", "dependence", "n_states", "rows")},
    )
