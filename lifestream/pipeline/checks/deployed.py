"""The current model as checks need it: with its calibration, which is stored on first use."""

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
from lifestream.pipeline.records import codec, row_status
from lifestream.pipeline.records.schema import columns_of
from lifestream_storage.format.catalogue import Catalogue, Change


@dataclass(frozen=True, eq=False)
class Deployed:
    catalogue: Catalogue
    """As it was when the check began."""
    number: int
    model: Model
    calibration: Calibration

    @property
    def columns(self) -> tuple[str, ...]:
        return columns_of(self.catalogue)

    def gather(self, context: Context, rows: Mapping[str, Sequence[int]]) -> StoredStates:
        """The summaries of these rows, from every piece written so far."""
        latest = context.repository.read()
        row_status.require_unchanged(self.catalogue, latest, _shards(rows))
        return gather(context, latest, rows, model_basis(latest, self.number))


def deploy(context: Context, catalogue: Catalogue) -> Deployed:
    repository, number = context.repository, resolve_number(catalogue, None)
    model = load_model(repository, catalogue, number)
    if record := catalogue["calibrations"].get(str(number)):
        calibration = codec.load(repository, record["folders"]["calibration"], Calibration)
    else:
        calibration = _calibrate(context, catalogue, number, model)
    return Deployed(catalogue, number, model, calibration)


def _calibrate(context: Context, catalogue: Catalogue, number: int, model: Model) -> Calibration:
    rows = row_status.learned(catalogue, number)
    if not rows:
        raise DataError(
            f"None of the rows that model {number} learned from remain, so its checks cannot be "
            "calibrated. Run `fit` again."
        )
    calibration = calibrate(model, gather(context, catalogue, rows, model_basis(catalogue, number)))
    path = codec.save(context.repository, "calibrations", calibration)

    def decide(latest: Catalogue) -> Change:
        row_status.require_unchanged(catalogue, latest, _shards(rows))
        if str(number) in latest["calibrations"]:  # from the same rows and seed
            return {}
        return {"calibrations": {str(number): {"folders": {"calibration": path}}}}

    context.repository.commit_or_discard([path], decide)
    return calibration


def _shards(rows: Mapping[str, Sequence[int]]) -> set[int]:
    return {number for numbers in rows.values() for number in numbers}
