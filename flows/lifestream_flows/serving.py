"""Keeping `watch` on its schedule, until a signal ends it."""

from __future__ import annotations

import asyncio
import logging
import signal
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import PrefectException
from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType

from lifestream.service import logs, metrics
from lifestream.service.config import Config, Schedule
from lifestream.service.passes import IncompleteError, Pass
from lifestream_flows.launch import any_server, exiting_on_sigterm, replace_console
from lifestream_flows.publishing import store_id
from lifestream_flows.scheduled import watch
from lifestream_flows.server import environment, real_server
from lifestream_storage.errors import InputError, StoreError

_POLL_SECONDS = 5.0
_TIDY_SECONDS = 30.0


def once(path: Path) -> Pass:
    """One pass, in this process."""
    with any_server():
        try:
            return watch(str(path))
        except IncompleteError as error:
            return error.done


def serve(path: Path, config: Config) -> None:
    """Each pass is a process of its own, so that a crash or a leak ends with it."""
    replace_console(logs.console(config.logs.format, logging.WARNING, store=config.store))
    with (
        logs.sent_to(logs.console(config.logs.format, store=config.store)),
        suppress(KeyboardInterrupt),
        exiting_on_sigterm(),
        metrics.serving(config) as scrape,
        real_server(config.prefect.port) as pages,
        environment({"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}),
    ):
        extra = f" Metrics are at {scrape}." if scrape else ""
        message = f"Watching {config.inbox.path}. Prefect is at {pages}.{extra}"
        logs.info("serving", message, inbox=config.inbox.path, prefect=pages, metrics=scrape)
        try:
            asyncio.run(_run(path, config))
        except* (httpx.HTTPError, PrefectException, RuntimeError) as errors:
            cause: BaseException = errors
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise StoreError(f"Lost the Prefect server at {pages}: {cause}") from None
        logs.info("stopped", "Stopped.")


def prefect_schedule(schedule: Schedule) -> CronSchedule | IntervalSchedule:
    if schedule.cron is None:
        return IntervalSchedule(interval=timedelta(seconds=schedule.every))
    try:
        return CronSchedule(cron=schedule.cron, timezone=schedule.timezone)
    except ValueError:
        raise InputError(
            f'schedule.cron: {schedule.cron!r} is not a cron expression such as "0 6 * * *".'
        ) from None


async def _run(path: Path, config: Config) -> None:
    # The store keeps overlapping passes correct. One at a time only saves work.
    poll = min(_POLL_SECONDS, config.schedule.every / 2)
    runner = Runner("lifestream", query_seconds=poll, prefetch_seconds=0, limit=1)
    deployment = await runner.aadd_deployment(
        await watch.ato_deployment(
            f"store-{store_id(config.store)}",
            schedules=[prefect_schedule(config.schedule)],
            parameters={"config": str(path)},
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
    )
    async with get_client() as client:
        await client.create_flow_run_from_deployment(deployment)  # the first pass need not wait
    await _drop_backlog(deployment)
    tidying = asyncio.create_task(_keep_tidy(deployment))
    before = signal.signal(signal.SIGINT, runner.handle_sigterm)  # the runner takes only SIGTERM
    try:
        await runner.start()
    finally:
        signal.signal(signal.SIGINT, before)
        tidying.cancel()


async def _keep_tidy(deployment: UUID) -> None:
    while True:
        await asyncio.sleep(_TIDY_SECONDS)
        with suppress(httpx.HTTPError, PrefectException):  # the runner reports a lost server
            await _drop_backlog(deployment)


async def _drop_backlog(deployment: UUID) -> None:
    """Runs pile up behind a long pass or an outage, and the oldest does the work of them all."""
    overdue = FlowRunFilter.model_validate(
        {
            "state": {"type": {"any_": ["SCHEDULED"]}},
            "expected_start_time": {"before_": datetime.now(UTC)},
        }
    )
    async with get_client() as client:
        while runs := await client.read_flow_runs(
            deployment_filter=DeploymentFilter.model_validate({"id": {"any_": [deployment]}}),
            flow_run_filter=overdue,
            sort=FlowRunSort.EXPECTED_START_TIME_ASC,
            offset=1,
        ):
            for run in runs:
                await client.delete_flow_run(run.id)
