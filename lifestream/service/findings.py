"""What somebody should be told, put into the store's outbox exactly once.

A finding is committed together with the mark that says that it was raised.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

from lifestream.core.wording import counted, listed
from lifestream.pipeline.checks.history import load_findings
from lifestream.pipeline.records.tables import CHECKS, HMM_CHECKS, WINDOWS, Window
from lifestream.service.config import Config
from lifestream.service.tables import (
    OUTBOX,
    RAISED,
    REPORTED,
    SEEN_CHECKS,
    SEEN_HMM_CHECKS,
    SILENCE,
    Raised,
    Reported,
    Seen,
    Silence,
    Undelivered,
)
from lifestream_storage.format.catalogue import (
    Catalogue,
    Change,
    Json,
    Slot,
    Table,
    combine,
    now,
)
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import SHARDS

MOST_DETAILED = 50
"""States or files in one finding. Prefect limits the size of an event."""


def collect(repository: Repository, config: Config) -> None:
    """Raise the findings of every check since the last call, whoever ran it, and of silence."""
    for decide in (partial(_drifts, repository), _hidden, _silence):
        repository.retrying(partial(repository.commit, partial(decide, config)))


def rejected(catalogue: Catalogue, config: Config, reasons: Mapping[str, str]) -> Change:
    """The change that raises one finding for these bad files, if there are any."""
    if not reasons:
        return {}
    first = next(iter(reasons.values()))
    summary = f"Refused {counted(len(reasons), 'file')}. {first}"
    details = {"n_files": len(reasons), "files": dict(islice(reasons.items(), MOST_DETAILED))}
    return _raised(catalogue, config, "rejected", summary, details)


def last_arrival(catalogue: Catalogue) -> float | None:
    """When the store last gained rows."""
    latest = max((shard.ingested for shard in catalogue[SHARDS].values()), default=None)
    return datetime.fromisoformat(latest).timestamp() if latest else None


def _raised(catalogue: Catalogue, config: Config, kind: str, summary: str, details: Json) -> Change:
    head = {"id": str(uuid.uuid4()), "kind": kind, "time": now(), "store": config.store}
    owed = ["event", "webhook"] if config.webhook else ["event"]
    record = Undelivered(head | {"summary": summary} | details, owed)
    counts = catalogue[RAISED] or Raised()
    counts = replace(counts, **{kind: getattr(counts, kind) + 1})
    return catalogue.appended(OUTBOX, record) | RAISED.put(counts)


def _unseen(
    catalogue: Catalogue, table: Table[int, Any], mark: Slot[Seen]
) -> tuple[list[int], Change]:
    """The records of a numbered table since the last look, and the change that marks them seen."""
    seen = (catalogue[mark] or Seen()).seen
    numbers = sorted(number for number in catalogue[table] if number > seen)
    return numbers, mark.put(Seen(numbers[-1])) if numbers else {}


def _drifts(repository: Repository, config: Config, catalogue: Catalogue) -> Change:
    """A drift is news only in rows not yet reported: a new model judges the old ones again."""
    windows = catalogue[WINDOWS]
    numbers, change = _unseen(catalogue, CHECKS, SEEN_CHECKS)
    over = [state for state in catalogue[REPORTED] if state not in windows]
    change = combine(change, catalogue.dropped(REPORTED, over))
    for number in numbers:
        record = catalogue[CHECKS][number]
        if not record.drifted:
            continue
        so_far = catalogue.after(change)
        states: dict[str, Any] = {}
        reported: dict[str, Reported] = {}
        for one in load_findings(repository, catalogue, number).findings:
            # Rows that were accepted or forgotten meanwhile are no longer held.
            held = set(one.shards).intersection(windows.get(one.state, Window()).drifted)
            before = reported.get(one.state) or so_far[REPORTED].get(one.state, Reported())
            if one.result.verdict != "drift" or held.issubset(before.shards):
                continue
            reported[one.state] = Reported(sorted(held.union(before.shards)))
            result = one.result
            states[one.state] = {
                "rows": result.rows,
                "score": result.score,
                "moved": list(result.moved),
                "columns": result.columns,
                "explanation": result.explanation,
                "shards": list(one.shards),
            }
        if states:
            summary = f"Drift in {listed(states)}, against model {record.model}."
            details: Json = {"model": record.model, "check": number, "n_states": len(states)}
            details["states"] = dict(islice(states.items(), MOST_DETAILED))
            raised = _raised(so_far, config, "drift", summary, details)
            change = combine(change, raised, REPORTED.put_all(reported))
    return change


def _hidden(config: Config, catalogue: Catalogue) -> Change:
    numbers, change = _unseen(catalogue, HMM_CHECKS, SEEN_HMM_CHECKS)
    for number in numbers:
        result = catalogue[HMM_CHECKS][number].result
        if (verdict := result["verdict"]) in ("drift", "anomaly"):
            summary = f"The hidden-state model of {result['column']!r} gave the verdict {verdict}."
            details = {"check": number, "result": result}
            raised = _raised(catalogue.after(change), config, f"hidden_{verdict}", summary, details)
            change = combine(change, raised)
    return change


def _silence(config: Config, catalogue: Catalogue) -> Change:
    """Bad files and copies bring no rows, and so do not break a silence."""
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
        _raised(catalogue, config, "silence", summary, details),
        SILENCE.put(replace(record, reported=since)),
    )
