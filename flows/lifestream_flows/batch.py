"""Flows that are started by hand: each step alone, and `run` for the whole job.

Their parameters are plain JSON. `options`, `ingest`, `fit` and `compute` take dictionaries with
the keys of a config file's tables.
"""

import json
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect import flow

from lifestream.compute.progress import Progress, no_progress
from lifestream.pipeline.checks.step import StoreCheck
from lifestream.pipeline.ingest.step import Ingested
from lifestream.pipeline.models.results import StoredModel
from lifestream.pipeline.options import FitOptions, IngestOptions
from lifestream.pipeline.records import row_status
from lifestream.service.options import ComputeOptions
from lifestream_flows import tasks
from lifestream_flows.publishing import publish

progress: ContextVar[Progress] = ContextVar("progress", default=no_progress)
"""Set by a caller that has a terminal."""

_INGEST, _FIT, _COMPUTE = IngestOptions(), FitOptions(), ComputeOptions()


@dataclass(frozen=True)
class Run:
    """What `run` did: an ingest, and then a fit or a check."""

    ingested: Ingested
    result: StoredModel | StoreCheck

    def to_dict(self) -> dict[str, Any]:
        step = "fit" if isinstance(self.result, StoredModel) else "check"
        return self.result.to_dict() | {"step": step, "ingested": self.ingested.to_dict()}


@flow(name="lifestream-ingest", persist_result=False)
def ingest(
    store: str,
    files: list[str],
    options: IngestOptions = _INGEST,
    compute: ComputeOptions = _COMPUTE,
) -> Ingested:
    """Add files, folders, globs or URLs to a store."""
    with compute.opened(store, progress.get()) as context:
        ingested = tasks.ingest(context, files, options)
    publish(context.repository.location, files=ingested.files)
    return ingested


@flow(name="lifestream-moments", persist_result=False)
def moments(store: str, compute: ComputeOptions = _COMPUTE) -> int:
    """Bring a store's moments up to date. Gives the number of rows that were new."""
    with compute.opened(store, progress.get()) as context:
        return tasks.moments(context)


@flow(name="lifestream-fit", persist_result=False)
def fit(store: str, options: FitOptions = _FIT, compute: ComputeOptions = _COMPUTE) -> StoredModel:
    """Fit a new model version."""
    with compute.opened(store, progress.get()) as context:
        model = tasks.fit(context, **vars(options))
    publish(context.repository.location, model=model)
    return model


@flow(name="lifestream-check", persist_result=False)
def check(store: str, compute: ComputeOptions = _COMPUTE) -> StoreCheck:
    """Give a verdict on the rows that await one."""
    with compute.opened(store, progress.get()) as context:
        checked = tasks.check(context)
    publish(context.repository.location, check=checked)
    return checked


@flow(name="lifestream-run", persist_result=False)
def run(
    store: str,
    files: list[str],
    ingest: IngestOptions = _INGEST,
    fit: FitOptions = _FIT,
    compute: ComputeOptions = _COMPUTE,
    listing: str | None = None,
) -> Run:
    """Ingest, update the moments, and then fit if the store has no model, or else check.

    `listing` is a local JSON file with a list of further files, for when there are too many for
    Prefect's limit on the size of parameters.
    """
    if listing:
        files = [*files, *json.loads(Path(listing).read_bytes())]
    with compute.opened(store, progress.get()) as context:
        ingested = tasks.ingest(context, files, ingest)
        tasks.moments(context)
        if row_status.current_model(context.repository.read()):
            checked = tasks.check(context)
            publish(context.repository.location, files=ingested.files, check=checked)
            return Run(ingested, checked)
        model = tasks.fit(context, **vars(fit))
        publish(context.repository.location, files=ingested.files, model=model)
        return Run(ingested, model)
