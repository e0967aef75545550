"""The current model with its calibration, which is computed and stored on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lifestream.adapt.prediction.predictor import Predictor
from lifestream.adapt.prediction.watch import PredictorWatch
from lifestream.core.errors import DataError
from lifestream.core.states import States
from lifestream.life.model import Model
from lifestream.monitor import Calibration, Check, calibrate, check_states
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.predictor import load_predictor
from lifestream.pipeline.models.versions import load_model, resolve_number
from lifestream.pipeline.moments.basis import FrozenMap, model_basis
from lifestream.pipeline.moments.step import gather
from lifestream.pipeline.moments.stored import StoredStates
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.schema import columns_of
from lifestream.pipeline.records.tables import CALIBRATIONS, MODELS, OfModel
from lifestream_storage.format.catalogue import Catalogue, Change


@dataclass(frozen=True, eq=False)
class CalibratedModel:
    catalogue: Catalogue
    """As it was when the check began."""
    number: int
    model: Model
    calibration: Calibration
    predictor: Predictor | None
    basis: FrozenMap | None

    def check(self, states: States, floor: float | None = None) -> Check:
        """The verdicts on these states, with the predictor's score if there is a predictor."""
        rows = self.calibration.typical_rows
        watch = PredictorWatch(self.predictor, rows) if self.predictor else None
        return check_states(self.model, self.calibration, states, self.columns, floor, watch)

    @property
    def columns(self) -> tuple[str, ...]:
        return columns_of(self.catalogue)

    def gather(
        self, context: Context, rows: Mapping[str, Sequence[int]], *, only_labelled: bool = False
    ) -> StoredStates:
        """The summaries of these rows, using all that has been cached so far."""
        latest = context.repository.read()
        row_status.require_unchanged(self.catalogue, latest, row_status.shards_in(rows))
        return gather(
            context, latest, rows, self.basis, bounds=self.model.bounds, only_labelled=only_labelled
        )


def load_calibrated(
    context: Context, catalogue: Catalogue, number: int | None = None
) -> CalibratedModel:
    """A model version: by default, the current one."""
    repository, number = context.repository, resolve_number(catalogue, number)
    model, calibration = load_model(repository, catalogue, number), None
    if record := catalogue[CALIBRATIONS].get(number):
        calibration = repository.load(record.folders["calibration"], Calibration)
    if calibration is None or not calibration.watches:  # version 0.1 did not watch columns
        calibration = _calibrate(context, catalogue, number, model)
    predictor = load_predictor(repository, catalogue, number)
    return CalibratedModel(
        catalogue, number, model, calibration, predictor, model_basis(catalogue, number)
    )


def load_reference(context: Context, current: CalibratedModel) -> CalibratedModel | None:
    """The fixed reference of an automatic refit, unless it or all of its rows are gone."""
    catalogue = current.catalogue
    number = catalogue[MODELS][current.number].reference
    if number is None or number not in catalogue[MODELS] or catalogue[MODELS][number].lost:
        return None
    if not row_status.learned(catalogue, number):
        return None
    return load_calibrated(context, catalogue, number)


def _calibrate(context: Context, catalogue: Catalogue, number: int, model: Model) -> Calibration:
    rows = row_status.learned(catalogue, number)
    if not rows:
        raise DataError(
            f"None of the rows that model {number} learned from remain, so its checks cannot be "
            "calibrated. Run `fit` again."
        )
    basis, labelled = model_basis(catalogue, number), model.pool.embedder.conditional
    states = gather(context, catalogue, rows, basis, bounds=model.bounds, only_labelled=labelled)
    calibration = calibrate(model, states)
    path = context.repository.save("calibrations", calibration)

    def decide(latest: Catalogue) -> Change:
        row_status.require_unchanged(catalogue, latest, row_status.shards_in(rows))
        if latest[CALIBRATIONS].get(number) != catalogue[CALIBRATIONS].get(number):
            return {}  # another process has stored the same one
        return CALIBRATIONS.put(number, OfModel({"calibration": path}))

    context.repository.commit(decide, [path])
    return calibration
