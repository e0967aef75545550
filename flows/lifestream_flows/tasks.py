"""One Prefect task for each step. Dask does the fine-grained work inside them."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, ParamSpec, TypeVar

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State

from lifestream.pipeline.checks.refit import refit as refit_step
from lifestream.pipeline.checks.step import check as check_step
from lifestream.pipeline.context import Context
from lifestream.pipeline.ingest.step import Ingested
from lifestream.pipeline.ingest.step import ingest as ingest_step
from lifestream.pipeline.maintenance.clean import clean as clean_step
from lifestream.pipeline.models.fit import fit as fit_step
from lifestream.pipeline.moments.step import update
from lifestream.pipeline.options import IngestOptions
from lifestream.report.page import report as report_step
from lifestream.service.config_messages import for_log
from lifestream_storage.errors import DamagedStoreError, InputError, StoreError

P = ParamSpec("P")
T = TypeVar("T")

_RETRY_SECONDS = [2.0, 10.0]


def _may_pass(_task: Any, _run: Any, state: State[Any]) -> bool:
    """Whether to retry. A store, a network or a cluster can recover, unlike bad input or damage."""
    error = state.data
    passing = isinstance(error, StoreError | OSError | CancelledError)
    return passing and not isinstance(error, DamagedStoreError)


def step(name: str, function: Callable[P, T]) -> Task[P, T]:
    """A task with retries. The store knows what is done already, so Prefect keeps no result."""
    return task(
        name=name,
        retries=len(_RETRY_SECONDS),
        retry_delay_seconds=_RETRY_SECONDS,
        retry_condition_fn=_may_pass,
        cache_policy=NO_CACHE,
        persist_result=False,
    )(function)


class RefusedError(InputError):
    """Some files were refused. Prefect logs this message, so only `ingested` quotes their cells."""

    def __init__(self, message: str, ingested: Ingested) -> None:
        super().__init__(message)
        self.ingested = ingested


def _ingest(context: Context, files: list[str], options: IngestOptions) -> Ingested:
    ingested = ingest_step(context, files, **vars(options), errors="report")
    try:
        Ingested(tuple(map(for_log, ingested.files))).raise_refusals()
    except InputError as error:
        raise RefusedError(str(error), ingested) from None
    return ingested


ingest = step("ingest", _ingest)
moments = step("moments", update)
fit = step("fit", fit_step)
check = step("check", check_step)
refit = step("refit", refit_step)
clean = step("clean", clean_step)
report = step("report", report_step)
