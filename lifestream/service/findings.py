"""What somebody should be told, put into the store's outbox exactly once.

A finding is committed together with the mark that says that it was raised.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice

from lifestream.core.wording import counted
from lifestream.pipeline.records.tables import HMM_CHECKS
from lifestream.service import alarms
from lifestream.service.config import Config
from lifestream.service.raising import MOST_DETAILED, raised, unseen
from lifestream.service.tables import SEEN_HMM_CHECKS, SILENCE, Silence
from lifestream_storage.format.catalogue import Catalogue, Change, combine
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS


def collect(repository: Repository, config: Config) -> None:
    """Raise the findings of all that has happened since the last call, whoever did it."""
    checks = partial(alarms.checks, repository)
    for decide in (
        checks,
        alarms.resolved,
        alarms.gaps,
        alarms.refits,
        _hidden,
        _resumed,
        _silence,
    ):
        repository.retrying(partial(repository.commit, partial(decide, config)))


def rejected(catalogue: Catalogue, config: Config, reasons: Mapping[str, str]) -> Change:
    """The change that raises one finding for these bad files, if there are any."""
    if not reasons:
        return {}
    first = next(iter(reasons.values()))
    summary = f"Refused {counted(len(reasons), 'file')}. {first}"
    details = {"n_files": len(reasons), "files": dict(islice(reasons.items(), MOST_DETAILED))}
    return raised(catalogue, config, "rejected", summary, details)


def last_arrival(catalogue: Catalogue) -> float | None:
    """When the store last gained rows."""
    latest = max((shard.ingested for shard in catalogue[SHARDS].values()), default=None)
    return datetime.fromisoformat(latest).timestamp() if latest else None


def _hidden(config: Config, catalogue: Catalogue) -> Change:
    numbers, change = unseen(catalogue, HMM_CHECKS, SEEN_HMM_CHECKS)
    for number in numbers:
        result = catalogue[HMM_CHECKS][number].result
        if (verdict := result["verdict"]) in ("drift", "anomaly"):
            summary = f"The hidden-state model of {result['column']!r} gave the verdict {verdict}."
            details = {"check": number, "result": result}
            finding = raised(catalogue.after(change), config, f"hidden_{verdict}", summary, details)
            change = combine(change, finding)
    return change


def _resumed(config: Config, catalogue: Catalogue) -> Change:
    record = catalogue[SILENCE]
    if record is None or not 0 < record.reported < (last_arrival(catalogue) or 0):
        return {}
    summary = f"New rows have come from {config.inbox.path} again."
    finding = raised(catalogue, config, "resolved", summary, {"inbox": config.inbox.path})
    return combine(finding, SILENCE.put(replace(record, reported=0)))


def _silence(config: Config, catalogue: Catalogue) -> Change:
    """Raise one finding for a spell without new rows. Bad files and copies do not end it."""
    if (limit := config.inbox.silent_after) is None:
        return {}
    record = catalogue[SILENCE]
    if record is None:
        return SILENCE.put(Silence(time.time()))
    since = max(record.watched_from, last_arrival(catalogue) or 0)
    if since <= record.reported or time.time() - since < limit:
        return {}
    stamp = datetime.fromtimestamp(since, UTC).isoformat(timespec="seconds")
    summary = f"No new rows have come from {config.inbox.path} since {stamp}."
    details = {"inbox": config.inbox.path, "since": stamp}
    return combine(
        raised(catalogue, config, "silence", summary, details),
        SILENCE.put(replace(record, reported=since)),
    )
