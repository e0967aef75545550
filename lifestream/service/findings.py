"""What somebody should be told, put into the store's outbox exactly once.

A finding is committed together with the mark that says that it was raised. The marks are in the
tables "service" and "reported".
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

from lifestream.core.wording import counted, listed
from lifestream.pipeline.checks.history import load_findings
from lifestream.pipeline.records.hmm import CHECKS as HIDDEN_CHECKS
from lifestream.service.config import Config
from lifestream_storage.format.catalogue import Catalogue, Change, Record, combine, now
from lifestream_storage.format.repository import Repository

OUTBOX = "outbox"
KINDS = ("drift", "hidden_drift", "hidden_anomaly", "rejected", "silence")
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
    latest = max((shard["ingested"] for shard in catalogue["shards"].values()), default=None)
    return datetime.fromisoformat(latest).timestamp() if latest else None


def _raised(
    catalogue: Catalogue, config: Config, kind: str, summary: str, details: Record
) -> Change:
    head = {"id": str(uuid.uuid4()), "kind": kind, "time": now(), "store": config.store}
    record = {
        "finding": head | {"summary": summary} | details,
        "owed": ["event", "webhook"] if config.webhook else ["event"],
        "claimed_until": 0,
    }
    counts = catalogue["service"].get("raised", {})
    counted: Change = {"service": {"raised": counts | {kind: counts.get(kind, 0) + 1}}}
    return combine(catalogue.appended(OUTBOX, record), counted)


def _unseen(catalogue: Catalogue, table: str) -> tuple[list[int], Change]:
    """The records of a numbered table since the last look, and the change that marks them seen."""
    seen = catalogue["service"].get(table, {}).get("seen", 0)
    numbers = sorted(number for number in map(int, catalogue[table]) if number > seen)
    return numbers, {"service": {table: {"seen": numbers[-1]}}} if numbers else {}


def _drifts(repository: Repository, config: Config, catalogue: Catalogue) -> Change:
    """A drift is news only in rows not yet reported: a new model judges the old ones again."""
    windows = catalogue["windows"]
    numbers, change = _unseen(catalogue, "checks")
    over = [state for state in catalogue["reported"] if state not in windows]
    change = combine(change, {"reported": dict.fromkeys(over)})
    for number in numbers:
        record = catalogue["checks"][str(number)]
        if not record["drifted"]:
            continue
        so_far = catalogue.after(change)
        states: dict[str, Any] = {}
        reported: dict[str, Any] = {}
        for one in load_findings(repository, catalogue, number).findings:
            # Rows that were accepted or forgotten meanwhile are no longer held.
            held = set(one.shards).intersection(windows.get(one.state, {}).get("drifted", ()))
            before = reported.get(one.state) or so_far["reported"].get(one.state, {"shards": []})
            if one.result.verdict != "drift" or held.issubset(before["shards"]):
                continue
            reported[one.state] = {"shards": sorted(held.union(before["shards"]))}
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
            summary = f"Drift in {listed(states)}, against model {record['model']}."
            details = {"model": record["model"], "check": number, "n_states": len(states)}
            details["states"] = dict(islice(states.items(), MOST_DETAILED))
            raised = _raised(so_far, config, "drift", summary, details)
            change = combine(change, raised, {"reported": reported})
    return change


def _hidden(config: Config, catalogue: Catalogue) -> Change:
    numbers, change = _unseen(catalogue, HIDDEN_CHECKS)
    for number in numbers:
        result = catalogue[HIDDEN_CHECKS][str(number)]["result"]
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
    record = catalogue["service"].get("silence")
    if record is None:
        return {"service": {"silence": {"watched_from": time.time(), "reported": 0}}}
    since = max(record["watched_from"], last_arrival(catalogue) or 0)
    if since <= record["reported"] or time.time() - since < limit:
        return {}
    stamp = datetime.fromtimestamp(since, UTC).isoformat(timespec="seconds")
    summary = f"No new rows have come from {config.inbox.path} since {stamp}."
    details = {"inbox": config.inbox.path, "since": stamp}
    return combine(
        _raised(catalogue, config, "silence", summary, details),
        {"service": {"silence": record | {"reported": since}}},
    )
