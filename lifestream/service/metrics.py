"""Prometheus metrics. They are read from the store, so no restart resets them."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lifestream.monitor.results import SEVERITY
from lifestream.pipeline.checks.history import load_findings
from lifestream.pipeline.checks.incidents import followed
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.alarms import COLUMNS, INCIDENTS, Kind
from lifestream.pipeline.records.tables import CHECKS, MODELS
from lifestream.service import findings, inbox, logs
from lifestream.service.config import Config
from lifestream.service.tables import OUTBOX, RAISED, Raised
from lifestream_storage.backends.opening import write_file
from lifestream_storage.errors import InputError, StoreError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

_NORMS = ("frobenius", "spectral", "distance")


def write_textfile(config: Config) -> None:
    """Write the metrics for the node exporter's textfile collector, if the config asks."""
    if config.metrics and config.metrics.textfile:
        write_file(config.metrics.textfile, generate_latest(_registry(config)))


@contextmanager
def serving(config: Config) -> Iterator[str | None]:
    """Answer scrapes meanwhile, if the config has a port. Gives the URL."""
    if not config.metrics or config.metrics.port is None:
        yield None
        return
    host, port = config.metrics.host, config.metrics.port
    try:
        server, _ = start_http_server(port, host, _registry(config))
    except OSError as error:
        raise InputError(
            f"Cannot serve metrics on {host}, port {port}: {error.strerror}. "
            "Change the port or the host in [metrics]."
        ) from None
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()


def _registry(config: Config) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(config))
    return registry


class _Collector:
    """Reads the metrics at each scrape. No label holds a state, as there may be thousands."""

    def __init__(self, config: Config) -> None:
        self._config, self._repository = config, Repository(config.store)
        self._lock = threading.Lock()

    def collect(self) -> list[Metric]:
        metrics: list[Metric] = []
        try:
            with self._lock:
                catalogue = self._repository.read(may_be_new=True)
                metrics += _store(catalogue)
                metrics += _checks(self._repository, catalogue)
                metrics += _incidents(followed(self._repository, catalogue))
                metrics += _inbox(self._config, catalogue)
            up = 1
        except (StoreError, InputError, OSError) as error:
            logs.warning("metrics", f"Some metrics are missing: {error}")
            up = 0
        return [_gauge("up", "Whether the store and the inbox could be read.", up), *metrics]


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"lifestream_{name}", meaning, value)


def _by(
    family: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    label: str,
    values: Mapping[str, float],
) -> Metric:
    metric = family(f"lifestream_{name}", meaning, labels=[label])
    for key, value in values.items():
        metric.add_metric([key], value)
    return metric


def _store(catalogue: Catalogue) -> Iterator[Metric]:
    model, held = row_status.current_model(catalogue), row_status.held(catalogue)
    unchecked = row_status.unchecked(catalogue, model) if model else {}
    yield _gauge("rows", "Rows in the store.", sum(s.rows for s in catalogue[SHARDS].values()))
    yield _gauge("states", "States in the store.", len(row_status.everything(catalogue)))
    yield _gauge(
        "unchecked_rows", "Rows that await a verdict.", row_status.count_all(catalogue, unchecked)
    )
    yield _gauge(
        "drifted_rows", "Rows that fits leave out for drift.", row_status.count_all(catalogue, held)
    )
    yield _gauge("drifted_states", "States with such rows.", len(held))
    if arrived := findings.last_arrival(catalogue):
        yield _gauge("last_ingest_timestamp_seconds", "When rows last arrived.", arrived)
    if model:
        yield _gauge("model_version", "The current model.", model)
        yield _gauge("model_features", "How many it keeps.", catalogue[MODELS][model].k)
    counts = vars(catalogue[RAISED] or Raised())
    yield _by(CounterMetricFamily, "findings", "Findings raised.", "kind", counts)
    yield _gauge("undelivered_findings", "Findings in the outbox.", len(catalogue[OUTBOX]))


def _checks(repository: Repository, catalogue: Catalogue) -> Iterator[Metric]:
    verdicts: Counter[str] = Counter(dict.fromkeys(SEVERITY, 0))
    for record in catalogue[CHECKS].values():
        verdicts.update(record.verdicts)
    yield _by(CounterMetricFamily, "verdicts", "Verdicts given.", "verdict", verdicts)
    if not catalogue[CHECKS]:
        return
    number = max(catalogue[CHECKS])
    record, latest = catalogue[CHECKS][number], load_findings(repository, catalogue, number)
    checked = datetime.fromisoformat(record.time).timestamp()
    yield _gauge("last_check_timestamp_seconds", "When a verdict was last given.", checked)
    if scores := [one.result.score for one in latest.findings if one.result.score is not None]:
        yield _gauge(
            "drift_score", "The last check's largest score. Above 1 is drift.", max(scores)
        )
    if (effect := latest.together) and record.model == row_status.current_model(catalogue):
        norms = {name: getattr(effect, name) for name in _NORMS}
        meaning = "Of all rows checked against the current model."
        yield _by(GaugeMetricFamily, "perturbation_norm", meaning, "norm", norms)
        yield _gauge("perturbation_angle_degrees", "How far they would turn it.", effect.angle)
        if effect.gap is not None:
            yield _gauge("eigengap", "Between the kept and the discarded directions.", effect.gap)
        advised = bool(latest.harmless and latest.harmless.refit_advised)
        yield _gauge("refit_advised", "Whether the harmless ones call for a refit.", advised)


def _incidents(catalogue: Catalogue) -> Iterator[Metric]:
    incidents, none = catalogue[INCIDENTS].values(), dict.fromkeys(get_args(Kind), 0)
    ongoing = [one for one in incidents if not one.ending]
    kinds = none | Counter(one.kind for one in ongoing)
    yield _by(GaugeMetricFamily, "open_incidents", "Incidents that are open.", "kind", kinds)
    yield CounterMetricFamily("lifestream_incidents", "Incidents opened.", len(incidents))
    if ongoing:
        oldest = datetime.fromisoformat(ongoing[0].opened).timestamp()
        yield _gauge(
            "oldest_incident_timestamp_seconds", "When the oldest open one opened.", oldest
        )
    columns = dict.fromkeys((name for one in incidents for name in one.columns), 0)
    columns |= Counter(name for one in ongoing for name in one.columns)
    meaning = "Open incidents that name a column, for each that any incident has named."
    yield _by(GaugeMetricFamily, "column_incidents", meaning, "column", columns)
    muted = {name: 1 for name, settings in catalogue[COLUMNS].items() if settings.muted}
    yield _by(GaugeMetricFamily, "column_muted", "1 for each muted column.", "column", muted)


def _inbox(config: Config, catalogue: Catalogue) -> Iterator[Metric]:
    listing = inbox.scan(config.inbox, catalogue)
    waiting = listing.ready + listing.settling
    lag = max((time.time() - arrival.changed for arrival in waiting), default=0)
    yield _gauge("inbox_waiting_files", "Files that are yet to be ingested.", len(waiting))
    yield _gauge("inbox_lag_seconds", "How long the oldest of them has waited.", max(lag, 0))
    yield _gauge("inbox_unknown_files", "Files of no known format.", len(listing.unknown))
