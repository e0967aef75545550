"""The current model with its calibration, which is computed and stored on first use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lifestream.core.errors import DataError
from lifestream.core.model import Model
from lifestream.monitor import Calibration, calibrate
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.versions import load_model, resolve_number
from lifestream.pipeline.moments.prefilter import model_basis
from lifestream.pipeline.moments.step import gather
from lifestream.pipeline.moments.stored import StoredStates
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.schema import columns_of
from lifestream.pipeline.records.tables import CALIBRATIONS, OfModel
from lifestream_storage.format.catalogue import Catalogue, Change


@dataclass(frozen=True, eq=False)
class CalibratedModel:
    catalogue: Catalogue
    """As it was when the check began."""
    number: int
    model: Model
    calibration: Calibration

    @property
    def columns(self) -> tuple[str, ...]:
        return columns_of(self.catalogue)

    def gather(self, context: Context, rows: Mapping[str, Sequence[int]]) -> StoredStates:
        """The summaries of these rows, using all that has been cached so far."""
        latest = context.repository.read()
        row_status.require_unchanged(self.catalogue, latest, row_status.shards_in(rows))
        return gather(context, latest, rows, model_basis(latest, self.number))


def load_calibrated(context: Context, catalogue: Catalogue) -> CalibratedModel:
    repository, number = context.repository, resolve_number(catalogue, None)
    model = load_model(repository, catalogue, number)
    if record := catalogue[CALIBRATIONS].get(number):
        calibration = repository.load(record.folders["calibration"], Calibration)
    else:
        calibration = _calibrate(context, catalogue, number, model)
    return CalibratedModel(catalogue, number, model, calibration)


def _calibrate(context: Context, catalogue: Catalogue, number: int, model: Model) -> Calibration:
    rows = row_status.learned(catalogue, number)
    if not rows:
        raise DataError(
            f"None of the rows that model {number} learned from remain, so its checks cannot be "
            "calibrated. Run `fit` again."
        )
    calibration = calibrate(model, gather(context, catalogue, rows, model_basis(catalogue, number)))
    path = context.repository.save("calibrations", calibration)

    def decide(latest: Catalogue) -> Change:
        row_status.require_unchanged(catalogue, latest, row_status.shards_in(rows))
        if number in latest[CALIBRATIONS]:  # from the same rows and seed
            return {}
        return CALIBRATIONS.put(number, OfModel({"calibration": path}))

    context.repository.commit_or_discard([path], decide)
    return calibration
